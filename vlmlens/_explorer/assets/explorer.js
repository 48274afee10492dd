// What is chosen, the map that follows from it, and the redrawing of every view.

const FIRST_LENS_DEPTH = 0.85; // regions start to read as words late in the model

/** With an edit, the answers may differ in length. The same word number is shown in both, as far as it goes. */
function wordIn(run, state) {
  return Math.min(state.word, run.words.length - 1);
}

function largestOnPictures(data, maps) {
  const cells = data.views.flatMap((view) => view.cells);
  const onCells = (values) => (cells.length ? cells.map((cell) => values[cell.position]) : Array.from(values));
  return largestSize(maps.filter(Boolean).flatMap(onCells));
}

function lensMap(state, run) {
  const lens = run.lenses[state.lens];
  const best = (position) => lens.guessesAt(lens.nearestLayer(state.layer), position)[0];
  const values = new Float32Array(run.width);
  for (const position of lens.positions) values[position] = best(position).probability;
  return {
    values,
    scale: probabilityScale(),
    wordAt: (position) => readable(best(position).text),
    describe: (position) => `${quoted(best(position).text)}: ${percent(values[position])}`,
  };
}

/** For each run, a value at each position, or null. The runs share one scale. */
function mapsOf(data, state) {
  if (state.mode === "plain") return data.runs.map(() => null);
  if (state.mode === "lens") return data.runs.map((run) => lensMap(state, run));
  const isSaliency = state.mode === "saliency";
  const all = data.runs.map((run) =>
    isSaliency ? run.saliencyOf(wordIn(run, state)) : run.attentionOf(wordIn(run, state), state.head),
  );
  const top = largestOnPictures(data, all);
  const scale = isSaliency
    ? new Scale({ top, above: SUPPORTS, below: OPPOSES, format: signed, lowText: "against", highText: "supports" })
    : attentionScale(top);
  const heats = data.runs.map((run) => (isSaliency ? run.heatOf(wordIn(run, state)) : null));
  const heatScale = new Scale({ ...scale, top: Math.max(...heats.map((heat) => (heat ? largestSize(heat) : 0))) });
  return all.map(
    (values, number) =>
      values && {
        values,
        scale,
        isAttention: !isSaliency,
        textScale: new Scale({ ...scale, top: largestInText(data, values, !isSaliency) }),
        heat: heats[number] && { values: heats[number], side: data.runs[number].heat.side, scale: heatScale },
        describe: (position) => scale.format(values[position]),
      },
  );
}

/** Text has a scale of its own, since one word can outweigh any region. */
function largestInText(data, values, withPictures) {
  const parts = data.prompt.filter((part) => withPictures || !part.isPicture);
  const totals = parts.map(({ first, stop }) => totalOver(values, first, stop));
  return largestSize([...totals, ...values.slice(data.prompt.at(-1).stop)]);
}

function openingSentence(data, state, run) {
  const word = run.words[wordIn(run, state)];
  const lens = run.lenses[state.lens];
  if (state.mode === "lens") return `Each region's likeliest token after layer ${lens.nearestLayer(state.layer)}.`;
  if (state.mode === "attention")
    return `Where ${headName(data, state.head)} looked when ${quoted(word.text)} was begun.`;
  return `The model wrote ${quoted(word.text)} with probability ${percent(word.probability)}.`;
}

function strongestInWords(data, state, map) {
  const what = state.mode === "saliency" ? "that supports it most" : "with the most attention";
  const strongest = strongestRegion(data, map.values);
  if (!strongest) return state.mode === "saliency" ? "No region supports it." : "No region gets any attention.";
  const view = data.views[strongest.view];
  const place = `${placeInWords(strongest.cell, view.size)}${data.views.length > 1 ? ` of “${view.name}”` : ""}`;
  return `The region ${what} is at the ${place} (${map.describe(strongest.cell.position)}).`;
}

function chosenInWords(regions, map) {
  if (regions.length === 1 || map.wordAt) return `The chosen region has ${map.describe(regions.at(-1))}.`;
  return `The ${regions.length} chosen regions have ${map.scale.format(totalAt(map.values, regions))}.`;
}

function summary(data, state, run, map) {
  const sentences = [data.runs.length > 1 ? `${run.name}:` : "", openingSentence(data, state, run)];
  if (data.placeless) sentences.push(`The picture has no regions, since ${data.placeless}.`);
  else if (state.mode === "attention" && !map) sentences.push("This page does not hold that head's map.");
  else if (map && state.regions.length) sentences.push(chosenInWords(state.regions, map));
  else if (map && !map.wordAt) sentences.push(strongestInWords(data, state, map));
  if (map?.isAttention) sentences.push(attentionAccount(data, state, map.values));
  return sentences.join(" ").trim();
}

function marksInWords(data, state) {
  const view = data.views[state.view];
  const marks = [];
  if (state.mode === "saliency" || state.mode === "attention") marks.push("Solid frame: the strongest region.");
  if (state.regions.length) marks.push("Dashed frames: your choice. Hold Shift to add regions.");
  if (state.mode === "lens" && view.cells.length > MOST_WORDS_ON_A_PICTURE)
    marks.push("Choose a region to see its word.");
  if (unseenPart(view)) marks.push("Dark: cropped away, so the model never saw it.");
  if (data.runs.some((run) => run.sinks.length)) marks.push("✕ or dotted underline: an attention sink.");
  return marks.join(" ");
}

function leftOut(data) {
  const [run] = data.runs;
  const notes = [];
  if (run.keptHeads.length < run.nPatterns) {
    const kept = `the maps of ${run.keptHeads.length} of ${run.nPatterns} heads`;
    notes.push(`To stay small, this page holds ${kept}: those with the largest push or attention to the picture.`);
  }
  for (const lens of run.lenses.filter((lens) => lens.layers.length < data.nLayers)) {
    notes.push(`The ${lens.name} shows ${lens.layers.length} of ${data.nLayers} layers.`);
  }
  return notes.join(" ");
}

/** The word with the strongest region, and the head that pushes it most. */
function firstState(data) {
  const [run] = data.runs;
  const word = run.firstWord;
  const effects = run.directEffectsOf(word);
  const attention = run.pictureAttentionOf(word);
  return {
    run: 0,
    word,
    view: 0,
    head: indexOfLargest(
      attention.map((share, head) => (run.keptHeads.includes(head) ? share * (effects?.[head] ?? 1) : NaN)),
    ),
    layer: Math.floor(FIRST_LENS_DEPTH * data.nLayers),
    lens: 0,
    regions: [],
    mode: "saliency",
    headMeasure: "effect",
  };
}

function start() {
  const data = readData();
  const state = firstState(data);
  const prompt = new PromptView(data);
  const answers = data.runs.map((run, number) => new AnswerView(run, number, choose));
  const pictures = data.runs.map((_, number) => new PictureView(data, number, choose));
  const heads = new HeadsView(data, choose);
  const lens = new LensView(data, choose);

  function choose(change) {
    Object.assign(state, change);
    if ("word" in change && state.mode !== "attention") Object.assign(state, { mode: "saliency", regions: [] });
    const maps = mapsOf(data, state);
    const run = data.runs[state.run];
    const map = maps[state.run];
    if (("word" in change || "head" in change) && map && !state.regions.length) {
      state.view = strongestRegion(data, map.values)?.view ?? state.view;
    }
    byId("view").value = state.view;
    data.runs.forEach((each, number) => {
      answers[number].draw(wordIn(each, state), maps[number]);
      pictures[number].draw(state, maps[number]);
    });
    prompt.draw(run, map);
    heads.draw(state, run, wordIn(run, state));
    lens.draw(state, run, wordIn(run, state));
    byId("modes").querySelector(`[value="${state.mode}"]`).checked = true;
    byId("summary").textContent = summary(data, state, run, map);
    byId("marks").textContent = marksInWords(data, state);
    byId("map-legend").replaceChildren();
    maps.find(Boolean)?.scale.drawLegend(byId("map-legend"));
  }

  byId("view").append(...data.views.map((view, number) => element("option", { value: number }, view.name)));
  byId("view-choice").hidden = data.views.length === 1;
  byId("view").addEventListener("change", (event) => choose({ view: Number(event.target.value) }));
  byId("modes").addEventListener("change", (event) => choose({ mode: event.target.value }));
  byId("left-out").textContent = leftOut(data);
  choose({ word: state.word });
}

start();
