"""What our commands ask of OpenNMT-py."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

import torch

from ..analysis.adapter_protocol import Loaded
from ..errors import UsageError
from ..util.overwriting import files_named_in, refuse_to_overwrite
from ..util.shadow import shadow
from . import in_force, loading
from .installed import GENERATION
from .launch import run_training
from .plan import rates_of


def train() -> None:
    stock = import_module("onmt.bin.train")
    run_training(stock._get_parser(), stock.train)


def load(path: str, device: torch.device) -> Loaded:
    adapter, step, opt = loading.load_model(path, device)
    return Loaded(adapter, step, in_force.as_given("trace", opt), rates_of(opt))


def translate(argv: Sequence[str]) -> None:
    stock = import_module("onmt.bin.translate")
    with shadow(sys, argv=["onmt-gradlog translate", *argv]):
        opt, _ = stock._get_parser().parse_known_args()
        if not os.path.exists(opt.src):
            raise UsageError(f"-src: {opt.src} does not exist")
        for option in ("output", "log_file"):
            given = {key: value for key, value in vars(opt).items() if key != option}
            refuse_to_overwrite(f"-{option}", getattr(opt, option), files_named_in(given))
        for path in opt.models:  # For its messages: stock's would advise unsafe loading.
            loading.read(path)
        with GENERATION.translating(), loading.loading_opennmt_files():
            stock.main()
