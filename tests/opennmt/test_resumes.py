"""Nothing is lost or mixed up, whatever is resumed, and wherever it is saved."""

import errno
import fcntl
import os

import pytest
import safetensors.torch

from onmt_gradlog import open_run
from tests.support import events
from tests.support.plant import gradient_hook, on_trainer, one_nan, together

KEYS = {"log_gradients": True, "save_checkpoint_steps": 2}


def interrupt_at(step):
    def interrupt(grad):
        raise KeyboardInterrupt

    return on_trainer(gradient_hook("generator.bias", [step], interrupt))


@pytest.mark.parametrize("interrupted_in", [3, 4])
def test_a_resume_by_mistake_hides_nothing_of_the_run_that_goes_on(project, interrupted_in):
    project.train(**KEYS, train_steps=6)
    before = project.run().steps()
    project.train(
        **KEYS,
        train_steps=8,
        train_from="model_step_2.pt",
        prepare=interrupt_at(interrupted_in),
        expect=130,
    )
    project.train(**KEYS, train_steps=8, train_from="model_step_6.pt")
    run = project.run()
    assert run.steps()[:6].equals(before)
    assert run.scalars("grad", "model")["step"].tolist() == list(range(1, 9))
    if interrupted_in == 3:
        assert events.dashboard_steps(run.path / "tensorboard", "grad_norm/model") == list(
            range(1, 9)
        )


@pytest.mark.parametrize(
    "other",
    [{"train_steps": 2}, {"train_steps": 3}, {"train_steps": 6}, {"train_steps": 2, "layers": 1}],
)
def test_another_models_checkpoint_starts_a_new_run(project, other):
    project.train(**KEYS, train_steps=4)
    project.stock(seed=8, **other)
    step = other["train_steps"]
    project.train(**KEYS, train_steps=step + 1, train_from=f"stock_step_{step}.pt")
    assert project.run().steps()["step"].tolist() == [step + 1]
    assert len(open_run(project / "model_gradlog.1").steps()) == 4


@pytest.mark.parametrize(
    "keys", [{}, {"average_decay": 0.1}, {"save_format": "safetensors"}, {"model_dtype": "fp16"}]
)
def test_our_own_checkpoint_continues_under_any_name(project, keys):
    project.train(**KEYS, **keys)
    for path in project.folder.glob("model_step_2.*"):
        path.rename(project / f"best{path.suffix}".replace(".safe", ".00.safe"))
    project.train(**KEYS, **keys, train_from="best.pt", train_steps=4)
    assert project.run().steps()["step"].tolist() == [1, 2, 3, 4]


def test_only_our_own_files_are_counted_and_moved(project):
    keys = {
        "save_model": "exp/m",
        "gradlog_dir": "exp",
        "gradlog_max_gb": 0.005,
        "log_gradients": True,
    }
    project.train(**keys)
    (project / "exp/big.bin").write_bytes(bytes(6_000_000))
    assert not project.train(**keys, train_from="exp/m_step_3.pt", train_steps=4).lines(
        "gradlog_max_gb"
    )
    project.train(**keys, train_from="exp/m_step_4.pt", reset_optim="all", train_steps=1)
    assert sorted(os.listdir(project / "exp.1")) == [
        "launch-0001-step-1",
        "launch-0002-step-4",
        "manifest.json",
        "tensorboard",
    ]
    assert sorted(p.name for p in project.folder.glob("exp/*.pt")) == [
        f"m_step_{n}.pt" for n in (1, 3, 4)
    ]
    assert (
        len(open_run(project / "exp").steps())
        == len(list(project.folder.glob("exp/tensorboard/*")))
        == 1
    )


def test_a_last_checkpoint_that_fails_as_safetensors_leaves_no_half(project):
    def fail():
        def save_file(tensors, path):
            project.write(path, "half")
            raise safetensors.SafetensorError("No space left on device")

        safetensors.torch.save_file = save_file

    planted = together(fail, on_trainer(gradient_hook("generator.bias", [2], one_nan)))
    result = project.train(log_gradients=True, save_format="safetensors", prepare=planted, expect=3)
    assert result.lines("model_step_1.pt could not be written (SafetensorError")
    assert list(project.folder.glob("model_step*")) == []


@pytest.mark.parametrize("number", [524, errno.ENOTSUP, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(project, number):
    def refuse(*_):
        raise OSError(number, "no locks")

    result = project.train(**KEYS, prepare=lambda: setattr(fcntl, "flock", refuse))
    assert result.lines("cannot be locked here")
    assert len(project.run().steps()) == 3
