"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const unique = (items) => [...new Set(items)];
const BLUE = "#2563eb";

// Plotly reads labels as markup, and tokens such as <s> or &quot; must stay as they are.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function append(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function section(id, isRecorded, fill) {
  const element = byId(id);
  if (isRecorded) return fill();
  element.replaceChildren(element.firstElementChild);
  append(element, "p", element.dataset.missing);
}

function draw(id, traces, layout) {
  const base = { height: 300, margin: { l: 50, r: 10, t: 30, b: 45 }, font: { size: 12 } };
  const config = { displaylogo: false, responsive: true, modeBarButtons: [["toImage", "resetScale2d"]] };
  Plotly.react(id, traces, { ...base, ...layout }, config);
}

// Fills a menu and returns its value. The earlier choice stays if it is still on offer.
function choose(id, values, { label = String, last = false } = {}) {
  const menu = byId(id);
  const kept = values.findIndex((value) => String(value) === menu.value);
  menu.replaceChildren(...values.map((value) => new Option(label(value), value)));
  menu.selectedIndex = kept >= 0 ? kept : last ? values.length - 1 : 0;
  return values[menu.selectedIndex];
}

function interactive(id, redraw) {
  byId(id).addEventListener("change", redraw);
  redraw();
}

const title = (text) => ({ title: { text } });
const heading = (text) => ({ title: { text, font: { size: 14 }, x: 0, xref: "paper" } });
const logAxis = { type: "log", exponentformat: "e" };

// Ticks by position, since a sentence may repeat a token.
const labelledAxis = (labels) => ({
  tickvals: labels.map((_, index) => index),
  ticktext: labels.map(literal),
  ticks: "",
  automargin: true,
  showgrid: false,
  zeroline: false,
});

const rowsLayout = (names, xaxis) => ({
  height: 90 + 14 * Math.max(names.length, 6),
  margin: { t: 28, b: 45 },
  xaxis: { ...xaxis, showgrid: false, zeroline: false },
  yaxis: { ...labelledAxis(names), autorange: "reversed", tickfont: { size: 11 } },
});

function showFindings() {
  const parent = byId("findings");
  for (const { rule, step, name, message } of data.findings) {
    const card = append(parent, "article");
    append(card, "strong", `${rule} at step ${step}: ${name}`);
    append(card, "div", message);
  }
  const more = data.findingCount - data.findings.length;
  if (more) append(parent, "p", `And ${more} more, which onmt-gradlog show lists.`);
  if (!data.findingCount) append(parent, "p", "None: no rule fired on what this run recorded.");
}

function showCurves() {
  const marks = unique(data.findings.map((finding) => finding.step)).map((x) => ({
    type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper",
    line: { color: "#c2410c", width: 1, dash: "dot" },
  }));
  const titles = { loss: "Loss", grad_norm: "Gradient norm", clip_factor: "Clip factor" };
  for (const id of Object.keys(titles)) if (!data.curves[id]) byId(id).remove();
  for (const [id, { x, y }] of Object.entries(data.curves)) {
    const positive = y.every((value) => value === null || value > 0);
    const yaxis = id === "clip_factor" ? { range: [0, 1.05] } : positive ? { ...logAxis, dtick: logTicks(y) } : {};
    draw(id, [{ x, y, mode: "lines", line: { color: BLUE, width: 1.2 } }], {
      ...heading(titles[id]), height: 250, xaxis: title("step"), yaxis, shapes: marks,
    });
  }
}

// Plotly's own minor ticks read "2" and "5" at any magnitude, so a wide range gets none.
function logTicks(values) {
  const positive = values.filter((value) => value > 0);
  const decades = Math.log10(Math.max(...positive) / Math.min(...positive));
  return decades > 1.5 ? Math.ceil(decades / 8) : undefined;
}

function showHeatMap(id, { names, steps, values, merged }) {
  if (merged) byId(id).previousElementSibling.append(" Each cell is the largest of several samples.");
  const z = values.map((row) => row.map((value) => (value > 0 ? Math.log10(value) : null)));
  const powers = unique(z.flat().filter((value) => value !== null).map(Math.round));
  draw(id, [{
    type: "heatmap", x: steps, z, customdata: values, colorscale: "Viridis", hoverongaps: false,
    colorbar: { thickness: 12, tickvals: powers, ticktext: powers.map((power) => `1e${power}`) },
    hovertemplate: "%{y}<br>step %{x}: %{customdata:.4g}<extra></extra>",
  }], rowsLayout(names, { ...title("step"), ...(steps.length === 1 && { tickvals: steps }) }));
}

function showFlow() {
  const step = choose("flow-step", unique(data.flow.map((curve) => curve.step)), { last: true });
  const curves = data.flow.filter((curve) => curve.step === step);
  const traces = curves.map(({ name, x, y }) => ({
    name, x, y, mode: "lines+markers", line: { dash: name.endsWith("dc") ? "dot" : "solid" },
  }));
  draw("flow-chart", traces, {
    showlegend: true,
    xaxis: title("tokens before the last word"),
    yaxis: { ...title("mean norm"), ...logAxis, dtick: logTicks(curves.flatMap(({ y }) => y)), automargin: true },
  });
}

function showSaturation() {
  const step = choose("saturation-step", data.saturation.map((entry) => entry.step), { last: true });
  const { gates } = data.saturation.find((entry) => entry.step === step);
  const ends = { either: ["low", "high"], shut: ["low"], open: ["high"] };
  const counted = ends[choose("saturation-end", Object.keys(ends))];
  const z = Object.values(gates).map((gate) =>
    gate.low.map((_, unit) => counted.reduce((sum, end) => sum + gate[end][unit], 0)),
  );
  draw("saturation-chart", [{
    type: "heatmap", z, zmin: 0, zmax: 1, colorscale: [[0, "#f1f5f9"], [1, "#c2410c"]], hoverongaps: false,
    colorbar: { thickness: 12, tickformat: ".0%" },
    hovertemplate: "%{y}, unit %{x}: %{z:.0%}<extra></extra>",
  }], rowsLayout(Object.keys(gates), title("unit")));
}

const layerOf = (name) => name.slice(0, name.lastIndexOf("."));
const signalOf = (name) => name.slice(name.lastIndexOf(".") + 1);

function matrix({ shape: [rows, columns], data: encoded }) {
  const values = new Float32Array(Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0)).buffer);
  return Array.from({ length: rows }, (_, row) => [...values.subarray(row * columns, (row + 1) * columns)]);
}

function drawTokens(id, state, tokens, trace, layout) {
  if (!state?.shape[0]) return Plotly.purge(id);
  const heatMap = { type: "heatmap", z: matrix(state), colorbar: { thickness: 12, exponentformat: "e" } };
  draw(id, [{ ...heatMap, hovertemplate: "%{y}, %{x}: %{z:.4g}<extra></extra>", ...trace }], {
    height: 140 + 16 * Math.max(tokens.length, 10),
    yaxis: { ...labelledAxis(tokens), autorange: "reversed" },
    ...layout,
  });
}

function showSentence() {
  const step = choose("viewer-step", unique(data.sentences.map((one) => one.step)), { last: true });
  const offered = new Map(
    data.sentences.filter((one) => one.step === step).map((one) => [`${one.source} ${one.index + 1}`, one]),
  );
  const label = (key) => {
    const { source, line, src } = offered.get(key);
    return `${source === "batch" && line ? `line ${line}` : key}: ${src.join(" ").slice(0, 60)}`;
  };
  const { src, tgt, states } = offered.get(choose("viewer-sentence", [...offered.keys()], { label }));
  byId("viewer-text").textContent = src.join(" ") + (tgt.length ? `\n→ ${tgt.join(" ")}` : "");

  const names = Object.keys(states).filter((name) => name !== "attention");
  const layer = choose("viewer-layer", unique(names.map(layerOf)));
  const signal = choose("viewer-signal", names.filter((name) => layerOf(name) === layer).map(signalOf));
  const name = `${layer}.${signal}`;
  const state = states[name];
  const isSigmoid = /^gate_[iforz]$/.test(signal);
  const part = state && state.shape[1] < state.units ? ` (the first ${state.shape[1]} of ${state.units})` : "";
  byId("attention-chart").hidden = !states.attention;
  drawTokens(
    "state-chart", state,
    name === "encoder.final" ? ["final"] : name.startsWith("encoder") ? src : tgt,
    isSigmoid ? { colorscale: "Viridis", zmin: 0, zmax: 1 } : { colorscale: "RdBu", zmid: 0 },
    { ...heading(name), xaxis: title(`unit${part}`) },
  );
  drawTokens(
    "attention-chart", states.attention, tgt,
    { colorscale: [[0, "#fff"], [1, BLUE]], zmin: 0, zmax: 1 },
    { ...heading("attention"), xaxis: { ...labelledAxis(src), tickangle: -60 } },
  );
}

for (const [label, text] of Object.entries(data.overview)) {
  append(byId("overview"), "dt", label);
  append(byId("overview"), "dd", text);
}
showFindings();
section("curves", Object.keys(data.curves).length, showCurves);
section("grad-norms", data.gradNorms, () => showHeatMap("grad-norms-chart", data.gradNorms));
section("update-ratios", data.updateRatios, () => showHeatMap("update-ratios-chart", data.updateRatios));
section("flow", data.flow.length, () => interactive("flow", showFlow));
section("saturation", data.saturation.length, () => interactive("saturation", showSaturation));
section("viewer", data.sentences.length, () => interactive("viewer", showSentence));
