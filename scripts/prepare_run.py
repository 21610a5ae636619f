"""For run_train.sh, with the framework's name and its arguments: builds the vocabulary files that
are missing, then prints the run folder and TensorBoard's, or nothing if nothing is recorded."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from onmt_gradlog.cli import hide_opennmt_deprecations
from onmt_gradlog.errors import exit_on_error
from onmt_gradlog.options import Options


def prepare_opennmt(argv: list[str]) -> None:
    from onmt_gradlog.opennmt import config, config_commands

    from onmt.bin import train  # isort: skip

    parsed = config.parse(train._get_parser(), argv)
    build_missing_vocabulary(parsed.opt, partial(config_commands.build_vocabulary, argv))
    print_folders(parsed.options, parsed.opt.save_model, parsed.opt)


def prepare_eole(argv: list[str]) -> None:
    from onmt_gradlog.eole import config, config_commands

    parsed = config.parse(argv, "run_train.sh")
    build_missing_vocabulary(parsed.config, partial(config_commands.build_vocabulary, argv))
    print_folders(parsed.options, parsed.config.training.model_path.rstrip("/"), parsed.config)


def build_missing_vocabulary(config: Any, build: Callable[[str], None]) -> None:
    wanted = {"src": config.src_vocab, "tgt": None if config.share_vocab else config.tgt_vocab}
    if all(os.path.exists(path) for path in filter(None, wanted.values())):
        return
    # Built elsewhere first, so that a file which is already there is never replaced.
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        build(scratch)
        for side, path in wanted.items():
            for built in Path(scratch).glob(f"{side}*") if path else ():
                target = Path(path + built.name.removeprefix(side))
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(built, target)


def print_folders(options: Options, model: str, config: Any) -> None:
    if options.active:
        folder = options.gradlog_dir or f"{model}_gradlog"
        events = config.tensorboard_log_dir if config.tensorboard else f"{folder}/tensorboard"
        print(os.path.abspath(folder), os.path.abspath(events), sep="\n")


if __name__ == "__main__":
    hide_opennmt_deprecations()
    with exit_on_error("run_train.sh"):
        {"opennmt": prepare_opennmt, "eole": prepare_eole}[sys.argv[1]](sys.argv[2:])
