"""The report, in a real browser."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from selenium import webdriver
from selenium.webdriver.support.select import Select

from onmt_gradlog import open_run, watch
from onmt_gradlog.report.page import render
from tests.support.plant import gradient_hook, on_trainer, one_nan
from tests.support.workspace import EVERY_STEP, PROBES

SECTIONS = ["findings", "curves", "grad-norms", "update-ratios", "flow", "saturation", "viewer"]


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        self.driver.get("about:blank")
        self.driver.get_log("performance")
        self.driver.get(path.resolve().as_uri())

    def assert_quiet(self):
        assert [e for e in self.driver.get_log("browser") if e["level"] == "SEVERE"] == []
        logged = (json.loads(e["message"])["message"] for e in self.driver.get_log("performance"))
        asked = [
            m["params"]["request"]["url"]
            for m in logged
            if m["method"] == "Network.requestWillBeSent"
        ]
        assert [url for url in asked if not url.startswith(("data:", "blob:"))] == [
            self.driver.current_url
        ]

    def traces(self, chart):
        script = "return document.getElementById(arguments[0]).data"
        return self.driver.execute_script(script, chart)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def choose(self, **values):
        for menu, value in values.items():
            Select(self.driver.find_element("id", menu.replace("_", "-"))).select_by_value(value)


@pytest.fixture(scope="module")
def page():
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not browser or not shutil.which("chromedriver"):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in ("headless", "disable-gpu", "disable-quic", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    options.add_argument("--window-size=1280,900")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver)


def report(project, page, run="model_gradlog"):
    project.command("report", run)
    page.open(project / run / "report.html")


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
        (curve,) = page.traces(column)
        assert curve["x"] == [1, 2, 3]
        np.testing.assert_allclose(np.array(curve["y"], float), run.steps()[column], rtol=1e-6)
    for chart, kind, stat in (("grad-norms", "grad", "norm"), ("update-ratios", "update", "ratio")):
        table = run.scalars(kind, stat=stat, level="parameter").pivot(
            index="name", columns="step", values="value"
        )
        expected = table.loc[page.texts(f"#{chart} .ytick text")].to_numpy()
        (heat,) = page.traces(f"{chart}-chart")
        assert len(expected) == len(table)
        np.testing.assert_allclose(heat["customdata"], expected, rtol=1e-6)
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
    assert len(page.traces("update-ratios-chart")[0]["z"]) == 22
    page.assert_quiet()

    project.write("in.txt", "\na b c\n")
    project.command("trace", "-model", "model_step_3.pt", "-src", "in.txt", "-output", "traced")
    report(project, page, "traced")
    page.choose(viewer_sentence="batch 2", viewer_layer="encoder", viewer_signal="final")
    assert np.shape(page.traces("state-chart")[0]["z"]) == (1, 16)
    page.assert_quiet()


def test_thinning_keeps_every_spike(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    spikes = {1237: 500.0, 4001: 900.0}
    with watch(model, optimizer, log_gradients=True, gradlog_dir=tmp_path / "run"):
        for step in range(1, 5001):
            model.weight.grad = torch.full((1, 1), spikes.get(step, 1 + step % 7 / 10))
            optimizer.step()
    html = render(open_run(tmp_path / "run"))
    data = json.loads(html.split('type="application/json">')[1].split("</script>")[0])
    curve, (cells,) = data["curves"]["grad_norm"], data["gradNorms"]["values"]
    assert len(curve["x"]) <= 2002
    assert {x: y for x, y in zip(curve["x"], curve["y"], strict=True) if y > 2} == spikes
    assert (len(cells), [value for value in cells if value > 2]) == (400, [500, 900])
