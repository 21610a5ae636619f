"""`watch` in a job of several ranks."""

import math
import os

import pytest
import torch
from torch import distributed, nn

from onmt_gradlog import NonFiniteGradient, open_run, watch
from tests.support.small_loop import Net, sgd, step


def as_ranks(workspace, body):
    def run(rank):
        rendezvous = f"file://{workspace / 'rendezvous'}"
        distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
        torch.manual_seed(0)
        body(rank, Net())
        distributed.barrier()

    for process in [workspace.start(lambda rank=rank: run(rank)) for rank in (0, 1)]:
        process.wait()


@pytest.mark.parametrize("averages", [True, False])
def test_ranks_share_a_folder_and_skip_and_stop_together(workspace, averages):
    def body(rank, net):
        model = nn.parallel.DistributedDataParallel(net) if averages else net
        options = {"log_gradients": True, "log_hidden_states": True, "gradlog_max_skips": 2}
        with watch(model, optimizer := sgd(model), gradlog_on_nonfinite="skip", **options):
            for factor in (1, math.nan, 1, math.nan):
                step(model, optimizer, factor=factor if rank else 1)
            with pytest.raises(NonFiniteGradient):
                step(model, optimizer, factor=math.nan if rank else 1)
        torch.save(net.state_dict(), f"{rank}.pt")

    as_ranks(workspace, body)
    run = open_run(workspace / "gradlog")
    assert run.steps()["skipped"].tolist() == [False, True, False, True, True]
    assert {"rnn", "cell"} <= set(run.scalars(level="group")["name"])
    assert "rnn.l0.h" in run.sentences(1)[0].states
    torch.testing.assert_close(*(torch.load(workspace / f"{n}.pt") for n in (0, 1)), atol=0, rtol=0)
    assert sorted(os.listdir(run.path)) == [
        ".lock",
        "launch-0001-step-1",
        "manifest.json",
        "tensorboard",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("watched", [[0], [0, 1]])
def test_ranks_with_their_own_folder_or_none_wait_for_nobody(workspace, watched):
    def body(rank, net):
        optimizer = sgd(model := nn.parallel.DistributedDataParallel(net))
        if rank in watched:
            watch(model, optimizer, log_hidden_states=True, gradlog_dir=f"rank-{rank}")
        step(model, optimizer)

    as_ranks(workspace, body)
    assert [open_run(workspace / f"rank-{rank}").state_steps for rank in watched] == [[1]] * len(
        watched
    )
