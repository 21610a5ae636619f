"""The report, in a real browser."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from selenium.webdriver.common.keys import Keys

from onmt_gradlog import watch
from onmt_gradlog.report import viewer
from tests.support.browser import chromium
from tests.support.plant import gradient_hook, on_trainer, one_nan
from tests.support.workspace import EVERY_STEP, PROBES, sentence_pairs

SECTIONS = ["findings", "validation", "curves", "layers", "grad-norms", "update-ratios"]
SECTIONS += ["flow", "saturation", "viewer"]


@pytest.fixture(scope="module")
def page():
    with chromium() as page:
        yield page


def report(project, page, *flags, run="model_gradlog", width=1366):
    project.command("report", run, *flags)
    page.open(project / run / "report.html", width)


def test_charts_hold_the_recorded_values_and_controls_work(project, page):
    hostile = "</script> <b> &quot; <unk> <s> <b>"
    project.write("probe.src", f"a b\n{hostile}\nc\n")
    planted = on_trainer(gradient_hook("generator.bias", [2], one_nan))
    project.train(
        **EVERY_STEP, **PROBES, gradlog_on_nonfinite="skip", param_init=1.5, prepare=planted
    )
    report(project, page)
    run = project.run()
    assert [
        s.get_attribute("id") for s in page.driver.find_elements("tag name", "section")
    ] == SECTIONS
    assert page.texts("article div") == [finding.message for finding in run.findings()] != []

    for column in ("loss", "grad_norm", "clip_factor"):
        curve = page.traces(column)[0]
        assert curve["x"] == [1, 2, 3]
        np.testing.assert_allclose(np.array(curve["y"], float), run.steps()[column], rtol=1e-6)
    maps = ("grad-norms", "grad", "norm"), ("update-ratios", "update", "ratio")
    for (chart, kind, stat), level in product(maps, ("layer", "parameter")):
        page.choose(**{f"{chart}-level": level})
        table = run.scalars(kind, stat=stat, level=level).pivot(
            index="name", columns="step", values="value"
        )
        expected = table.loc[page.texts(f"#{chart} .ytick text")].to_numpy()
        heat = page.traces(f"{chart}-chart")[0]
        assert len(expected) == len(table)
        np.testing.assert_allclose(np.array(heat["customdata"], float), expected, rtol=1e-6)
        np.testing.assert_allclose(
            10 ** np.array(heat["z"], float)[:, 0], expected[:, 0], rtol=1e-6
        )

    page.choose(flow_step="1", saturation_step="1", saturation_end="open")
    curves = {curve["name"]: curve["y"] for curve in page.traces("flow-chart")}
    flow = run.flow(1).query("layer == 1 and signal == 'dc'")["norm"]
    np.testing.assert_allclose(curves["decoder.l1.dc"], flow, rtol=1e-6)
    gate = torch.cat([s.states["decoder.l1.gate_o"] for s in run.sentences(1)])
    row = page.texts("#saturation .ytick text").index("decoder.l1.gate_o")
    np.testing.assert_allclose(
        page.traces("saturation-chart")[0]["z"][row], (gate > 0.9).double().mean(0), atol=1e-4
    )

    page.choose(
        viewer_step="2",
        viewer_sentence="probe 2",
        viewer_layer="encoder.l1",
        viewer_signal="gate_f",
    )
    sentence = run.sentences(2, "probe")[1]
    assert page.traces("state-chart")[0]["z"] == sentence.states["encoder.l1.gate_f"].tolist()
    assert page.traces("attention-chart")[0]["z"] == sentence.states["attention"].tolist()
    assert page.texts("#state-chart .ytick text") == hostile.split()
    assert page.texts("#attention-chart .xtick text") == hostile.split()
    page.choose(viewer_layer="decoder.l0", viewer_step="3")
    sentence = run.sentences(3, "probe")[1]
    assert page.traces("state-chart")[0]["z"] == sentence.states["decoder.l0.gate_f"].tolist()
    assert page.texts("#state-chart .ytick text") == sentence.tgt
    page.assert_quiet()


def test_some_kinds_only_and_a_trace_with_an_empty_line(project, page):
    project.train(log_updates=True)
    report(project, page)
    assert page.texts("#grad-norms p") == ["Not recorded: set log_gradients."]
    page.choose(update_ratios_level="parameter")
    assert len(page.traces("update-ratios-chart")[0]["z"]) == 22
    page.assert_quiet()

    project.write("in.txt", "\na b c\n")
    project.command("trace", "-model", "model_step_3.pt", "-src", "in.txt", "-output", "traced")
    report(project, page, run="traced")
    page.choose(viewer_sentence="batch 2", viewer_layer="encoder", viewer_signal="final")
    assert np.shape(page.traces("state-chart")[0]["z"]) == (1, 16)
    page.assert_quiet()


def test_the_viewer_opens_on_a_probe_keeps_its_choices_and_says_what_it_left_out(project, page):
    project.write_corpus("probe", sentence_pairs(30, seed=2))
    project.train(**EVERY_STEP, **PROBES)
    project.command("report", "model_gradlog", prepare=lambda: setattr(viewer, "BYTES", 400_000))
    page.open(project / "model_gradlog/report.html")
    assert page.chosen("viewer-sentence") == "probe 1"
    page.choose(viewer_sentence="probe 4", viewer_layer="decoder.l1", viewer_signal="dc")
    for step in (3, 1):
        page.choose(viewer_step=str(step))
        state = project.run().sentences(step, "probe")[3].states["decoder.l1.dc"]
        assert page.traces("state-chart")[0]["z"] == state.tolist()
    assert " of 30 probes" in page.texts("#viewer-left-out")[0]
    assert "-lines" in page.texts("#viewer-left-out")[0]

    report(project, page, "-steps", 2, "-lines", "29-30")
    assert page.texts("#viewer-src span") == project.run().sentences(2, "probe")[28].src


@pytest.mark.parametrize("width", [1366, 390])
def test_a_long_sentence_is_readable_and_its_values_reachable_by_keyboard(project, page, width):
    project.write_corpus("probe", [("a b c " * 14, "A größer C " * 14), ("a b", "A B")])
    project.train(**EVERY_STEP, **PROBES)
    report(project, page, width=width)
    attention = project.run().sentences(3, "probe")[0].states["attention"]
    assert page.traces("attention-chart")[0]["zmax"] == attention.max().item() < 0.5
    for axis, along, count in (("x", "left", 42), ("y", "top", 43)):
        places = [box[along] for box in page.boxes(f"#attention-chart .{axis}tick text")]
        assert len(places) == count
        assert min(abs(a - b) for a, b in pairwise(places)) >= 12

    assert page.value("document.documentElement.scrollWidth") <= width
    (chart,) = page.boxes("#grad-norms-chart")
    assert all(box["left"] >= chart["left"] for box in page.boxes("#grad-norms-chart .ytick text"))
    assert page.boxes("#grad-norms-chart image")[0]["width"] > 250
    assert page.value("byId('grad-norms-chart').layout.dragmode") == (width > 600 and "zoom")

    page.driver.find_element("css selector", "#viewer-weights summary").send_keys(Keys.ENTER)
    page.driver.implicitly_wait(5)
    page.driver.find_element("css selector", "#viewer-weights td")
    cells = np.array(page.texts("#viewer-weights td"), float)
    np.testing.assert_allclose(cells, attention.flatten(), rtol=1e-4)

    # Only the long sentence reaches the far lags.
    full, faint, *_, counts = page.traces("flow-chart")
    assert (counts["y"][0], counts["y"][-1], len(faint["x"])) == (2, 1, 42)
    assert faint["opacity"] < 0.5 and full["x"] == [0, 1]
    page.assert_quiet()


def test_zero_not_finite_and_not_recorded_each_look_different(workspace, page):
    model = torch.nn.ParameterDict({"a": torch.ones(1), "b": torch.ones(1)})
    optimizer = torch.optim.SGD(model.parameters(), 0)
    keys = {"gradlog_dir": workspace / "model_gradlog", "gradlog_on_nonfinite": "skip"}
    with watch(model, optimizer, log_gradients=True, **keys) as watcher:
        for value in (1.0, 0.0, float("nan"), None):
            model["a"].grad = None if value is None else torch.tensor([value])
            model["b"].grad = torch.ones(1)
            watcher.log_loss(1 if value == 1 else float("nan"))
            optimizer.step()
    report(workspace, page)
    page.choose(grad_norms_level="parameter")
    _, *marks = page.traces("grad-norms-chart")
    names = ["zero", "not finite", "not recorded"]
    assert [mark["z"][0].index(1) for mark in marks] == [1, 2, 3]
    assert len({mark["colorscale"][0][1] for mark in marks}) == 3
    assert all(name in mark["hovertemplate"] for name, mark in zip(names, marks, strict=True))
    assert sorted(page.texts("#grad-norms .legendtext")) == sorted(names)
    assert (page.traces("loss")[-1]["name"], page.traces("loss")[-1]["x"]) == (
        names[1],
        [2, 3, 4],
    )
    assert page.texts("#loss .xtick text") == ["1", "2", "3", "4"]
    page.assert_quiet()


def test_thinning_keeps_every_spike_and_a_merged_cell_gives_its_range(workspace, page):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    spikes = {1237: 500.0, 4001: 900.0}
    with watch(model, optimizer, log_gradients=True, gradlog_dir=workspace / "model_gradlog"):
        for step in range(1, 5001):
            model.weight.grad = torch.full((1, 1), spikes.get(step, 1 + step % 7 / 10))
            optimizer.step()
    report(workspace, page)
    curve, heat = page.traces("grad_norm")[0], page.traces("grad-norms-chart")[0]
    assert len(curve["x"]) <= 2002
    assert {x: y for x, y in zip(curve["x"], curve["y"], strict=True) if y > 2} == spikes
    cells = dict(zip(heat["text"][0], heat["customdata"][0], strict=True))
    assert len(cells) == 400
    assert {when: value for when, value in cells.items() if value > 2} == {
        "the largest of steps 1,228 to 1,240": 500,
        "the largest of steps 3,997 to 4,009": 900,
    }
    assert cells["step 5,000"] == pytest.approx(1.2)


def test_the_trace_of_a_wrecked_checkpoint_has_findings_and_names_its_own_flags(project, page):
    project.stock(learning_rate=1e38, max_grad_norm=0)
    files = "-model stock_step_3.pt -src probe.src -tgt probe.tgt -output traced"
    project.command("trace", *files.split(), "-states", "attention")
    report(project, page, run="traced")
    assert page.texts("article strong")[0].startswith("nonfinite at step 3")
    (missing,) = page.texts("#missing")
    assert "-flow" in missing and "-states" in missing
    assert "log_" not in "".join(page.texts("section, #missing"))
    page.assert_quiet()


def test_the_viewer_shows_heads_attribution_unknown_words_and_probabilities(project, page):
    project.stock(**project.MODELS["transformer"])
    project.write_corpus("in", [("a rare b", "A B")])
    files = "-model stock_step_3.pt -src in.src -tgt in.tgt -output model_gradlog"
    project.command("trace", *files.split(), "-heads", "-attribute", "saliency")
    report(project, page)
    (sentence,) = project.run().sentences(3)
    head = next(name for name, key in sentence.state_keys.items() if key.head == 1)
    page.choose(viewer_head=head)
    for chart, name in (("attention-chart", head), ("attribution-chart", "attribution")):
        assert page.traces(chart)[0]["z"] == sentence.states[name].tolist()
    assert page.texts("#viewer-src .unknown") == ["rare"]
    titles = page.value("[...byId('viewer-tgt').children].map((span) => span.title)")
    shown = [float(title.split()[1]) for title in titles]
    np.testing.assert_allclose(shown, np.exp(sentence.log_probs.tolist()), rtol=1e-4)


def test_titles_tell_runs_apart_and_a_comparison_leads_with_what_differs(project, page):
    titles = set()
    for name, kind in (("a", "LSTM"), ("b", "GRU")):
        project.train(**EVERY_STEP, **PROBES, rnn_type=kind, gradlog_dir=f"{name}/model_gradlog")
        report(project, page, run=f"{name}/model_gradlog")
        titles.add(page.driver.title)
    assert len(titles) == 2
    project.command("report", "a/model_gradlog", "b/model_gradlog", "-output", "both.html")
    page.open(project / "both.html")
    assert page.texts("#options tbody th, #options td") == ["rnn_type", "LSTM", "GRU"]
    page.assert_quiet()
