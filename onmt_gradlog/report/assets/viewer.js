
const unique = (items) => [...new Set(items)];
const picked = new Map(); // What the reader chose in each menu, kept even while it is not on offer.

// Fills a menu and returns its value.
function choose(id, values, { label = String, fallback = values[0] } = {}) {
  const value = values.find((own) => String(own) === picked.get(id)) ?? fallback;
  byId(id).replaceChildren(...values.map((own) => new Option(label(own), own, false, own === value)));
  return value;
}

function matrix({ shape: [rows, columns], data: encoded }) {
  const values = new Float32Array(Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0)).buffer);
  return Array.from({ length: rows }, (_, row) => [...values.subarray(row * columns, (row + 1) * columns)]);
}

// Puts a figure together from the parts in state_maps.py.
function drawState(id, sentence, name) {
  const state = sentence.states[name];
  const isEmpty = !state?.shape.every(Boolean);
  byId(id).closest("figure").hidden = isEmpty;
  if (isEmpty) return;
  const { data: [trace], layout } = data.viewer.blanks[state.scale];
  const [rows, columns] = state.axes.map((place) => sentence.axes[place]);
  const z = matrix(state);
  const largest = z.flat().filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  draw(id, {
    data: [{ ...trace, z, ...(state.scale === "weights" && { zmax: largest || 1 }) }],
    layout: {
      ...layout,
      title: { ...data.viewer.heading, text: name.replaceAll("<", "&lt;") },
      xaxis: columns.layout,
      yaxis: rows.layout,
      height: rows.pixels + columns.across + 60,
      meta: { minWidth: columns.pixels + rows.across + 110 },
      ...(!state.hasUnits && { width: columns.pixels + rows.across + 110 }),
    },
  });
}

function showTokens(id, tokens, unknown, logProbs) {
  byId(id).replaceChildren();
  tokens.forEach((token, place) => {
    const span = append(byId(id), "span", token);
    byId(id).append(" ");
    span.classList.toggle("unknown", unknown.includes(place));
    if (!logProbs) return;
    const isFinite = logProbs[place] !== null;
    const probability = Math.exp(logProbs[place]);
    span.title = `probability ${isFinite ? cell(probability) : "not finite"}`;
    span.style.background = isFinite ? `rgb(234 88 12 / ${0.65 * (1 - probability)})` : "#e11d48";
  });
}

function leftOut(step, source, number, isHere) {
  const { sentences, counts, recordedSteps, nouns } = data.viewer;
  const total = counts[`${step} ${source}`];
  const held = sentences.filter((one) => one.step === step && one.source === source).length;
  const steps = unique(sentences.map((one) => one.step)).length;
  if (number > total) return `Step ${step} has no ${nouns[source]} ${number}.`;
  if (!isHere) {
    return `This page leaves out ${nouns[source]} ${number} at step ${step}, to stay small. ` +
      `To get it: onmt-gradlog report RUN -steps ${step} -lines ${number}`;
  }
  if (held === total && steps === recordedSteps) return "";
  return `This page holds ${held} of ${total} ${nouns[source]}s at this step, and ${steps} of ` +
    `${recordedSteps} steps. For others: onmt-gradlog report RUN -steps N -lines A-B`;
}

function showSentence() {
  const { sentences, nouns } = data.viewer;
  const steps = unique(sentences.map((one) => one.step)).sort((a, b) => a - b);
  const step = choose("viewer-step", steps, { fallback: steps.at(-1) });
  const keyOf = (one) => `${one.source} ${one.index + 1}`;
  const here = new Map(sentences.filter((one) => one.step === step).map((one) => [keyOf(one), one]));
  const label = (key) => {
    const [source, number] = key.split(" ");
    return `${nouns[source]} ${number}: ${here.get(key)?.src.join(" ").slice(0, 60) ?? "(left out)"}`;
  };
  const key = choose("viewer-sentence", unique(sentences.map(keyOf)), { label });
  const [source, number] = key.split(" ");
  const sentence = here.get(key);
  const origin = sentence?.origin ? `From ${sentence.origin}. ` : "";
  byId("viewer-left-out").textContent = origin + leftOut(step, source, Number(number), Boolean(sentence));
  byId("viewer-body").hidden = !sentence;
  if (!sentence) return;

  showTokens("viewer-src", sentence.src, sentence.srcUnknown);
  showTokens("viewer-tgt", sentence.tgt, sentence.tgtUnknown, sentence.logProbs);
  const states = Object.entries(sentence.states);
  const weights = states.filter(([name, state]) => name === "attention" || state.isHead);
  const heads = weights.sort(([, a], [, b]) => a.isHead - b.isHead).map(([name]) => name);
  byId("viewer-weights").hidden = !heads.length && !sentence.states.attribution;
  byId("viewer-head").parentElement.hidden = heads.length < 2;
  drawState("attention-chart", sentence, choose("viewer-head", heads));
  drawState("attribution-chart", sentence, "attribution");

  const ofUnits = states.filter(([, state]) => state.hasUnits);
  const place = choose("viewer-layer", unique(ofUnits.map(([, state]) => state.place)));
  const own = new Map(ofUnits.filter(([, state]) => state.place === place).map(([name, state]) => [state.signal, name]));
  byId("viewer-units").hidden = !own.size;
  drawState("state-chart", sentence, own.get(choose("viewer-signal", [...own.keys()])));
}

if (data.viewer) {
  byId("viewer").addEventListener("change", ({ target }) => {
    picked.set(target.id, target.value);
    showSentence();
  });
  showSentence();
}
