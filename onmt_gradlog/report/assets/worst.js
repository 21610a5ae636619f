// From a step, in a chart or in a table, to its worst lines.

function showLinesOf(step) {
  const { header, rows, places } = data.stepLines;
  const holder = byId("step-lines-table");
  byId("worst-step").value = step;
  holder.replaceChildren();
  if (!rows[step]) {
    append(holder, "p", `Nothing was recorded of the batch at step ${step}.`);
    return;
  }
  const withFiles = rows[step].map(([line, tokens, loss, corpus]) => [line, tokens, loss, places[corpus]]);
  appendTable(holder, [header, ...withFiles], "ends-in-text");
}

function goToLinesOf(step) {
  showLinesOf(step);
  byId("step-lines").scrollIntoView({ block: "nearest" });
}

if (data.stepLines) {
  const menu = byId("worst-step");
  menu.append(...Object.keys(data.stepLines.rows).map((step) => new Option(step, step)));
  menu.addEventListener("change", () => showLinesOf(menu.value));
  const stepCells = [...document.querySelectorAll("#worst .columns tbody th span")];
  for (const cell of stepCells) {
    const step = cell.textContent;
    cell.replaceChildren();
    append(cell, "button", step).addEventListener("click", () => goToLinesOf(step));
  }
  for (const id of ["loss", "grad_norm"]) {
    byId(id)?.on("plotly_click", ({ points }) => goToLinesOf(points[0].x));
  }
  showLinesOf(stepCells[0].textContent);
}
