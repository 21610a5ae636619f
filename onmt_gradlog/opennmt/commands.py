"""OpenNMT's own commands, as ours run them."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import UsageError
from ..util.shadow import shadow
from . import loading as checkpoints
from .launch import run_training


def train() -> None:
    stock = import_module("onmt.bin.train")
    run_training(stock._get_parser(), stock.train)


def translate(argv: Sequence[str]) -> None:
    stock = import_module("onmt.bin.translate")
    with shadow(sys, argv=["onmt-gradlog translate", *argv]):
        opt, _ = stock._get_parser().parse_known_args()
        if not os.path.exists(opt.src):
            raise UsageError(f"-src: {opt.src} does not exist")
        for path in opt.models:  # For its messages: stock's would advise unsafe loading.
            checkpoints.read(path)
        stock.main()
