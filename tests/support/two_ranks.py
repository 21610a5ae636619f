"""Runs a command with two gloo ranks on the CPU, through OpenNMT's own launch.

    SCENE="ours|stock FAULT" RENDEZVOUS=FILE python -m tests.support.two_ranks -config ...

Spawned workers import this module again, so its changes reach them too.
"""

import functools
import os
import signal
import sys

import onmt.bin.train
import onmt.inputters.inputter
import onmt.model_builder
import onmt.train_single
import onmt.utils.misc
import torch
from torch import distributed

from tests.support.plant import gradient_hook, on_trainer, one_nan, spy

torch.cuda.set_device = lambda device: None
torch.cuda.ByteTensor = torch.ByteTensor
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
onmt.utils.misc.use_gpu = onmt.model_builder.use_gpu = lambda opt: False

if hasattr(onmt.train_single, "IterOnDevice"):
    onmt.train_single.IterOnDevice.batch_to_device = staticmethod(lambda batch, device: None)
else:
    build_iterator = onmt.train_single.build_dynamic_dataset_iter
    onmt.train_single.build_dynamic_dataset_iter = lambda *args, **kwargs: build_iterator(
        *args, **kwargs | {"device_id": -1}
    )

join = distributed.init_process_group
rendezvous = "file://" + os.path.abspath(os.environ["RENDEZVOUS"])
distributed.init_process_group = lambda **kwargs: join(**kwargs | {"init_method": rendezvous})


def plant(command, fault, trainer):
    rank, inner = distributed.get_rank(), trainer.optim._optimizer

    def save_weights(*_):
        torch.save(dict(trainer.model.named_parameters()), f"{command}-rank-{rank}.pt")

    def die(*_):
        if trainer.optim.training_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    inner.register_step_post_hook(save_weights)
    if command == "stock" and rank == 0:
        spy("spy.pt")(trainer)
    if fault == "nan" and rank == 1:
        gradient_hook("encoder.rnn.bias_ih_l0", [2], one_nan)(trainer)
    if fault == "death" and rank == 1:
        inner.register_step_pre_hook(die)


on_trainer(functools.partial(plant, *os.environ["SCENE"].split()))()

if __name__ == "__main__":
    import multiprocessing

    from onmt_gradlog.cli.train import main

    ranks, start = [], multiprocessing.context.SpawnProcess.start
    multiprocessing.context.SpawnProcess.start = lambda self: (ranks.append(self), start(self))
    try:
        main() if os.environ["SCENE"].startswith("ours") else onmt.bin.train.main()
    finally:
        print("RANK CODES", [rank.exitcode for rank in ranks[:2]], file=sys.stderr)
