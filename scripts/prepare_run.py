"""For run_train.sh, with its arguments: builds the vocabulary files that are missing, then
prints the run folder and TensorBoard's folder, or nothing if the config records nothing."""

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from onmt_gradlog.cli import hide_opennmt_deprecations
from onmt_gradlog.errors import exit_on_error


def build_missing_vocabulary(opt: Namespace) -> None:
    from onmt.bin import build_vocab

    from onmt_gradlog.opennmt import config
    from onmt_gradlog.opennmt.inputs import checked_inputs

    wanted = {"src": opt.src_vocab, "tgt": None if opt.share_vocab else opt.tgt_vocab}
    if all(os.path.exists(path) for path in filter(None, wanted.values())):
        return
    # Built elsewhere first, so that a file which is already there is never replaced.
    with tempfile.TemporaryDirectory() as scratch, checked_inputs(), redirect_stdout(sys.stderr):
        flags = ["-n_sample", "-1", "-save_data", opt.save_data or f"{scratch}/data"]
        own = config.parse(build_vocab._get_parser(), [*sys.argv[1:], *flags]).opt
        own.src_vocab, own.tgt_vocab = f"{scratch}/src", f"{scratch}/tgt"
        build_vocab.build_vocab_main(own)
        for side, path in wanted.items():
            for built in Path(scratch).glob(f"{side}*") if path else ():
                target = Path(path + built.name.removeprefix(side))
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(built, target)


def main() -> None:
    from onmt.bin import train

    from onmt_gradlog.opennmt import config

    parsed = config.parse(train._get_parser(), sys.argv[1:])
    opt = parsed.opt
    build_missing_vocabulary(opt)
    if parsed.options.active:
        folder = os.path.abspath(parsed.options.gradlog_dir or f"{opt.save_model}_gradlog")
        print(folder)
        print(
            os.path.abspath(opt.tensorboard_log_dir) if opt.tensorboard else f"{folder}/tensorboard"
        )


if __name__ == "__main__":
    hide_opennmt_deprecations()
    with exit_on_error("run_train.sh"):
        main()
