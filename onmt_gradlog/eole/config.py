"""One command line and one YAML file, parsed into Eole's config and our options."""

import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

from eole.transforms import AVAILABLE_TRANSFORMS
from pydantic import ValidationError

from ..errors import UsageError
from ..nmt.config_checks import data_problems, transform_problems
from ..options import (
    TABLE,
    Options,
    add_flags,
    is_meant_for_us,
    misplaced_options,
    parse_options,
    unknown_option,
)
from ..util.messages import describe_error
from ..util.overwriting import files_named_in, refuse_to_overwrite
from ..util.shadow import shadow
from ..util.text import flattened, parse_yaml, read_config


class Parsed(NamedTuple):
    """Eole's config and our options, from one file and one command line."""

    config: Any  # Holds nothing of ours, since it is saved in every checkpoint.
    options: Options
    content: dict[str, Any]  # The file, without our keys.
    keys_in_file: list[str]

    @property
    def given(self) -> dict[str, object]:
        """The options that the user has set, by the last part of each key."""
        options = flattened({key: value for key, value in self.content.items() if key != "data"})
        return {key.rpartition(".")[2]: value for key, value in options.items()}


def parse(argv: Sequence[str], program: str) -> Parsed:
    commands, train = import_module("eole.bin.run"), import_module("eole.bin.run.train")
    parser, theirs = train._get_parser(), train.TrainConfig.model_fields
    parser.prog = program
    add_flags(parser)

    def refuse(message: str) -> None:  # In place of screens of usage.
        raise UsageError(message)

    with shadow(parser, error=refuse):
        args, unknown = parser.parse_known_args(list(argv))
    content = parse_yaml(os.path.expandvars(read_config(args.config)), args.config)
    if not isinstance(content, dict):
        raise UsageError(f"{args.config} must hold lines of the form `key: value`")
    flags = [word.lstrip("-").partition("=")[0] for word in unknown if word.startswith("-")]
    problems = [
        unknown_option(f) if is_meant_for_us(f) else f"-{f} is not a flag"
        for f in flags or unknown[:1]
    ]
    problems += misplaced_options(
        content, {*theirs, *import_module("eole.config.training").TrainingConfig.model_fields}
    )
    in_file = {key: content.pop(key) for key in TABLE if key in content}
    problems += [
        unknown_option(str(k)) for k in content if k not in theirs and is_meant_for_us(str(k))
    ]
    given = {key: value for key in TABLE if (value := vars(args).pop(key)) is not None}
    try:
        options = parse_options(in_file | given)
    except UsageError as error:
        problems.append(str(error))
    problems += _section_problems(content)
    if problems:
        raise UsageError(*problems)
    if isinstance(log_file := content.get("log_file"), str):
        inputs = [args.config, in_file, {k: v for k, v in content.items() if k != "log_file"}]
        refuse_to_overwrite("log_file", log_file, files_named_in(inputs))
    try:
        with shadow(commands, yaml=SimpleNamespace(safe_load=lambda text: content)):
            return Parsed(train.Train.build_config(args), options, content, list(in_file))
    except ValidationError as error:
        raise refusal(error) from None
    except Exception as error:  # Its checks take each value for what it should be.
        raise UsageError(f"Eole refuses this config: {describe_error(error)}") from error


def refusal(error: ValidationError) -> UsageError:
    """Pydantic's own message quotes the values, and configs can hold secrets."""
    problems = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"])) or "this config"
        problems.append(f"Eole refuses {key}: {problem['msg']}")
    return UsageError(*problems)


def _section_problems(content: dict[str, Any]) -> Iterator[str]:
    if "model" in content and not (content["model"] and isinstance(content["model"], dict)):
        yield "model must have keys indented under it, such as architecture: rnn"
    if not isinstance(content.get("training", {}), dict):
        yield "training must have keys indented under it, such as train_steps: 1000"
    yield from data_problems(content.get("data"))
    yield from transform_problems(content, AVAILABLE_TRANSFORMS)
