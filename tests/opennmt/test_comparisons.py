"""`plot` and `show`, for one run and for several."""

import numpy as np
import pytest

from onmt_gradlog import GradlogError, open_run, plot
from onmt_gradlog.report.page import render
from tests.support.project import TRANSFORMER
from tests.support.workspace import EVERY_STEP, PROBES, ROOT

KEYS = {**EVERY_STEP, **PROBES, "valid_steps": 1}


def test_each_figure_holds_the_recorded_values(project):
    project.train(**KEYS)
    run = project.run()
    assert plot(run, "loss").data[0].y == pytest.approx(run.steps()["loss"].tolist())
    accuracy = run.validation().query("metric == 'accuracy'")["value"].tolist()
    assert plot(run, "accuracy").data[0].y == pytest.approx(accuracy)
    for chart, kind, stat in (("layers", "grad", "norm"), ("update_ratios", "update", "ratio")):
        figure, table = plot(run, chart), run.scalars(kind, stat=stat, level="layer")
        table = table.pivot(index="name", columns="step", values="value")
        expected = table.loc[list(figure.layout.yaxis.ticktext)]
        np.testing.assert_allclose(figure.data[0].customdata, expected, rtol=1e-6)
    curves = {curve.name: curve.y for curve in plot(run, "flow", step=2, side="encoder").data}
    flow = run.flow(2, "encoder").query("layer == 0 and signal == 'dh'")
    assert curves["encoder.l0.dh"] == pytest.approx(flow["norm"].tolist())
    sentence = run.sentences(1)[0]
    np.testing.assert_array_equal(
        plot(sentence, "attention").data[0].z, sentence.states["attention"]
    )
    with pytest.raises(GradlogError, match="loss"):
        plot(run, "los")


def test_seeds_become_a_mean_with_its_range(project):
    for seed in (1, 2):
        project.train(name=f"seed{seed}", seed=seed, log_gradients=True)
    runs = [project.run(f"seed{seed}") for seed in (1, 2)]
    losses = np.array([run.steps()["loss"] for run in runs])
    drawn = [np.array(trace.y, float) for trace in plot(runs, "loss").data]
    assert any(y.shape == (3,) and np.allclose(y, losses.mean(0)) for y in drawn)
    assert all(np.isclose(np.concatenate(drawn), loss).any() for loss in losses.flat)


def test_runs_of_other_lengths_models_and_formats_compare(project):
    project.train(**KEYS)
    project.train(name="other", **KEYS, **TRANSFORMER, train_steps=5)
    runs = [project.run(), project.run("other"), open_run(ROOT / "tests/fixtures/format-1")]
    assert [len(trace.x) for trace in plot(runs, "loss").data] == [3, 5, 4]
    for chart in ("grad_norm", "accuracy", "layers", "update_ratios", "flow", "saturation"):
        assert plot(runs, chart).data
    assert "encoder_type" in render(runs)
    (line,) = project.command("show", *(run.path for run in runs)).lines("encoder_type")
    assert line.split() == ["encoder_type", "rnn", "transformer", "-"]


def test_decoded_traces_have_no_winner_and_two_models_are_not_one_trace(project):
    project.stock("lstm")
    project.stock("gru", rnn_type="GRU", train_steps=2)
    models = project.path("lstm"), project.path("gru", 2)
    for name, model in zip("ab", models, strict=True):
        project.command(
            "trace", "-model", model, "-src", "probe.src", "-decode", "-flow", "-output", name
        )
    assert project.command("show", "a", "b").log.startswith("A decoded trace is scored on")
    shown = project.command("show", "a")
    assert shown.lines("the model's own translations") and shown.lines("Gradient flow at step 3")
    words = "trace", "-model", *models, "-src", "probe.src", "-output", "both"
    assert project.command(*words, expect=2).lines("are of different models")


def test_the_validation_text_is_compared_by_its_content(project):
    keys = {"log_gradients": True, "valid_steps": 3}
    project.train(name="first", **keys)
    data = {"corpus_1": {"path_src": "train.src", "path_tgt": "train.tgt", "weight": 1}}
    copy = project.write_corpus("copy", list(zip(*project.lines("probe"), strict=True)))
    project.train(name="moved", seed=2, data=data | {"valid": copy}, **keys)
    project.write_corpus("probe", project.pairs[:3])
    project.train(name="other", seed=3, **keys)
    assert project.command("show", "first_gradlog", "moved_gradlog").lines("are one group")
    assert project.command("show", "first_gradlog", "other_gradlog").lines("on different data")
