"""A run that fits a device without us must fit in 5% more with us."""

import pytest
import torch

from onmt_gradlog import open_run
from tests.support.device_memory import CASES, train
from tests.support.plant import force_experiments


@pytest.mark.parametrize("case", CASES)
def test_a_run_finishes_under_a_cap_with_all_its_record(case, tmp_path, monkeypatch, caplog):
    force_experiments(monkeypatch.setattr)
    options = {"log_all": True, "gradlog_histogram_every": 2, "gradlog_replay": True}
    peak, expected = train(**CASES[case])
    _, weights = train(1.05 * peak, options | {"gradlog_dir": tmp_path / "tight"}, **CASES[case])
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert "lost one sample" not in caplog.text
    train(None, options | {"gradlog_dir": tmp_path / "roomy"}, **CASES[case])
    tight = open_run(tmp_path / "tight")
    for kind in ("grad", "update"):
        assert tight.scalars(kind, "model", "norm")["step"].tolist() == [1, 2, 3, 4, 5, 6]
    found, roomy = tight.scalars()["value"], open_run(tmp_path / "roomy").scalars()["value"]
    assert found.tolist() == pytest.approx(roomy.tolist(), rel=1e-4, abs=1e-7)


def test_the_cap_does_end_a_run_that_needs_more():
    peak, _ = train()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train(0.99 * peak)


def test_a_frozen_weight_is_never_copied(options, monkeypatch):
    copied, plain = [], torch._foreach_copy_

    def note(copies, tensors):
        copied.append(sum(tensor.numel() for tensor in tensors))
        plain(copies, tensors)

    monkeypatch.setattr(torch, "_foreach_copy_", note)
    train(None, options, has_lora=True)
    assert set(copied) == {3 * (2 * 128 * 2 + 2 + 128)}
    run = open_run(options["gradlog_dir"])
    assert set(run.scalars("update", "head.weight", "norm")["value"]) == {0}
    assert set(run.scalars("update", "head.weight", "zero_fraction")["value"]) == {1}
    assert run.scalars("weight", "head.weight", "norm")["value"].min() > 0
