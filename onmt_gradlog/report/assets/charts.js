"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const isTouched = matchMedia("(pointer: coarse), (max-width: 600px)").matches;

function append(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

// Undoes the escaping that plotly's labels need.
const plain = (label) => String(label).replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
const cell = (value) => (Number.isFinite(value) ? String(Number(value.toPrecision(5))) : "not finite");

function heatMapRows({ data: [heat, ...marks], layout }) {
  const values = heat.customdata ?? heat.z;
  const labels = layout.xaxis.ticktext;
  const columns = heat.text?.[0] ?? values[0].map((_, x) => labels?.[x] ?? x);
  const text = (value, y, x) => marks.find((mark) => mark.z[y][x])?.name ?? cell(value);
  const rows = values.map((row, y) => [layout.yaxis.ticktext[y], ...row.map((v, x) => text(v, y, x))]);
  return [["", ...columns], ...rows];
}

function curveRows({ data: traces, layout }) {
  const curves = traces.filter((trace) => !["mark", "repeat"].includes(trace.meta));
  const values = curves.map(({ x, y }) => new Map(x.map((at, index) => [at, y[index]])));
  const places = [...new Set(curves.flatMap((trace) => trace.x))].sort((a, b) => a - b);
  const names = curves.map(({ meta, name }) => (meta ? `${meta}: ${name}` : name));
  const rows = places.map((at) => [at, ...values.map((own) => (own.has(at) ? cell(own.get(at)) : ""))]);
  return [[layout.xaxis.title?.text ?? "", ...names], ...rows];
}

// A chart's values for keyboards and screen readers. The table is built when it is opened.
function offerValues(frame, figure) {
  const wasOpen = frame.querySelector("details")?.open;
  frame.querySelector("details")?.remove();
  const details = append(frame, "details");
  append(details, "summary", "Values");
  details.addEventListener("toggle", () => {
    if (details.querySelector("table")) return;
    const holder = Object.assign(append(details, "div"), { className: "scroll", tabIndex: 0 });
    const table = append(holder, "table");
    const rows = figure.data[0].type === "heatmap" ? heatMapRows(figure) : curveRows(figure);
    rows.forEach((row, y) => {
      const line = append(table, "tr");
      row.forEach((text, x) => append(line, x && y ? "td" : "th", plain(text)));
    });
  });
  details.open = wasOpen;
}

function draw(id, figure) {
  const element = byId(id);
  const frame = element.closest("figure");
  const { data: traces, layout } = structuredClone(figure);
  element.style.minWidth = `${layout.width ?? layout.meta.minWidth}px`;
  element.style.height = `${layout.height}px`;
  // On a touch screen a swipe must scroll, and not zoom.
  Plotly.react(element, traces, { ...layout, dragmode: isTouched ? false : "zoom" }, {
    displaylogo: false,
    responsive: !layout.width,
    displayModeBar: isTouched ? false : "hover",
    modeBarButtons: [["toImage", "resetScale2d"]],
  });
  offerValues(frame, figure);
}

for (const { id, figures } of data.charts) {
  const frame = byId(id).closest("figure");
  const redraw = () => {
    const figure = figures[[...frame.querySelectorAll("select")].map((menu) => menu.value).join("|")];
    draw(id, figure ?? {
      data: [{ x: [], y: [] }],
      layout: { height: 120, meta: {}, title: { text: "Not recorded" }, xaxis: { visible: false }, yaxis: { visible: false } },
    });
  };
  frame.addEventListener("change", redraw);
  redraw();
}
