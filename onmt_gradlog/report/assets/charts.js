// Draws the figures that Python made, and follows their menus.

const isTouched = matchMedia("(pointer: coarse), (max-width: 600px)").matches;
const NOTHING = {
  data: [],
  layout: { height: 120, meta: {}, title: { text: "Not recorded" }, xaxis: { visible: false }, yaxis: { visible: false } },
};

function draw(id, figure) {
  const element = byId(id);
  const { data: traces, layout } = structuredClone(figure);
  element.style.minWidth = `${layout.width ?? layout.meta.minWidth ?? 0}px`;
  element.style.height = `${layout.height}px`;
  // On a touch screen a swipe must scroll, and not zoom.
  layout.dragmode = isTouched ? false : "zoom";
  // Plotly.react would be quicker, but "Reset axes" would then return to the first picture's.
  Plotly.newPlot(element, traces, layout, {
    displaylogo: false,
    responsive: !layout.width,
    doubleClick: "reset",
    displayModeBar: isTouched ? false : "hover",
    modeBarButtons: [["toImage", "resetScale2d"]],
    toImageButtonOptions: { format: "svg", filename: id },
  });
  offerValues(element.closest("figure"), figure);
  element.parentElement.onscroll = () => pinRowLabels(element);
  pinRowLabels(element);
}

// Once a heat map is scrolled sideways, a copy of its row labels stays at the left edge.
function pinRowLabels(element) {
  const frame = element.closest(".frame");
  frame.querySelector(".pinned")?.remove();
  const ticks = [...element.querySelectorAll(".ytick text")];
  if (element.data[0]?.type !== "heatmap" || !element.parentElement.scrollLeft || !ticks.length) return;
  const area = element.querySelector(".nsewdrag").getBoundingClientRect();
  const boxes = ticks.map((tick) => tick.getBoundingClientRect());
  const pinned = append(frame, "div", "", "pinned");
  pinned.style.top = `${area.top - frame.getBoundingClientRect().top}px`;
  pinned.style.height = `${area.height}px`;
  pinned.style.width = `${Math.max(...boxes.map((box) => box.width)) + 10}px`;
  ticks.forEach((tick, row) => {
    append(pinned, "span", tick.textContent).style.top = `${boxes[row].top - area.top}px`;
  });
}

for (const [id, figures] of Object.entries(data.charts)) {
  const holder = byId(id).closest("figure");
  const redraw = () => {
    const choices = [...holder.querySelectorAll("select")].map((menu) => menu.value);
    draw(id, figures[choices.join("|")] ?? NOTHING);
  };
  holder.addEventListener("change", redraw);
  redraw();
}
