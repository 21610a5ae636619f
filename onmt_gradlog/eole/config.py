"""One command line and one YAML file, parsed into Eole's config and our options."""

import os
from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import ValidationError

from ..errors import UsageError
from ..options import (
    TABLE,
    Options,
    add_flags,
    is_meant_for_us,
    misplaced_options,
    parse_options,
    unknown_option,
)
from ..util.shadow import shadow
from ..util.text import parse_yaml, read_config


class Parsed(NamedTuple):
    config: Any  # Holds nothing of ours, since it is saved in every checkpoint.
    options: Options
    content: dict[str, Any]  # The file, without our keys.
    keys_in_file: list[str]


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
    if problems:
        raise UsageError(*problems)
    try:
        with shadow(commands, yaml=SimpleNamespace(safe_load=lambda text: content)):
            return Parsed(train.Train.build_config(args), options, content, list(in_file))
    except ValidationError as error:  # Its own message quotes values, and configs can hold secrets.
        raise UsageError(
            *(
                f"Eole refuses {'.'.join(map(str, own['loc'])) or 'this config'}: {own['msg']}"
                for own in error.errors()
            )
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Eole refuses this config: {error}") from error
