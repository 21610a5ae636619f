"""Runs our command with two spawned gloo ranks on the CPU. Rank 1 meets a NaN at step 2.

    RENDEZVOUS=FILE python -m tests.support.two_ranks -config ...

Spawned workers import this module again, so its changes reach them too.
"""

import os
import sys

import onmt.bin.train  # noqa: F401

from tests.support.plant import gloo_ranks, gradient_hook, on_rank, on_trainer, one_nan

gloo_ranks(os.environ["RENDEZVOUS"])
on_trainer(on_rank(1, gradient_hook("encoder.rnn.bias_ih_l0", [2], one_nan)))()

if __name__ == "__main__":
    import multiprocessing

    from onmt_gradlog.cli.train import main

    ranks, start = [], multiprocessing.context.SpawnProcess.start
    multiprocessing.context.SpawnProcess.start = lambda self: (ranks.append(self), start(self))
    try:
        main()
    finally:
        print("RANK CODES", [rank.exitcode for rank in ranks[:2]], file=sys.stderr)
