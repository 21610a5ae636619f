// A chart's values as a table, for keyboards and screen readers.

// Undoes the escaping that plotly's labels need.
function plain(label) {
  return String(label).replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

function heatMapRows({ data: [heat, ...marks], layout }) {
  const values = heat.customdata ?? heat.z;
  const columns = heat.text?.[0] ?? values[0].map((_, x) => layout.xaxis.ticktext?.[x] ?? x);
  const text = (value, y, x) => {
    const mark = marks.find((layer) => layer.z[y][x]);
    if (mark) return mark.name;
    return value === null ? "" : number(value);
  };
  const rows = values.map((row, y) => [layout.yaxis.ticktext[y], ...row.map((value, x) => text(value, y, x))]);
  return [["", ...columns], ...rows];
}

function curveRows({ data: traces, layout }) {
  const curves = traces.filter((trace) => !["mark", "repeat"].includes(trace.meta));
  const byPlace = curves.map(({ x, y, customdata }) => new Map(x.map((at, i) => [at, (customdata ?? y)[i]])));
  const places = [...new Set(curves.flatMap((trace) => trace.x))].sort((a, b) => a - b);
  const names = curves.map(({ meta, name }) => (meta ? `${meta}: ${name}` : name));
  const rows = places.map((at) => [at, ...byPlace.map((curve) => (curve.has(at) ? number(curve.get(at)) : ""))]);
  return [[layout.xaxis.title?.text ?? "step", ...names], ...rows];
}

// The table is built only when it is opened.
function offerValues(holder, figure) {
  const wasOpen = holder.querySelector("details")?.open;
  holder.querySelector("details")?.remove();
  if (!figure.data.length) return;
  const details = append(holder, "details");
  append(details, "summary", "Values");
  details.addEventListener("toggle", () => {
    if (details.querySelector("table")) return;
    const rows = figure.data[0].type === "heatmap" ? heatMapRows(figure) : curveRows(figure);
    appendTable(details, rows.map((row) => row.map(plain)));
  });
  details.open = wasOpen;
}
