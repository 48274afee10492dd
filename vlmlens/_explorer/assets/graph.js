// The page of an attribution graph. Targets are numbered as the nodes are, and the last one is the metric.

const MOST_NEIGHBOURS = 6;
const MOST_PICTURE_COLUMNS = 4;

function readGraph() {
  const data = JSON.parse(byId("data").textContent);
  for (const name of ["fromNodes", "fromTokens", "fromPositions"]) data[name] = unpacked(data[name], Float32Array);
  return { ...data, metric: data.nodes.length, runs: [{ name: "The picture", sinks: [] }] };
}

function tokenName(data, position) {
  const view = data.views.find((each) => each.cells.some((cell) => cell.position === position));
  const cell = view?.cells.find((each) => each.position === position);
  if (cell) return `${data.views.length > 1 ? view.name : "picture"}, ${placeInWords(cell, view.size)}`;
  return quoted(data.prompt.findLast((part) => part.first <= position).text);
}

function nodeName(data, number) {
  if (number === data.metric) return "the metric";
  const { layer, kind, unit, position } = data.nodes[number];
  return `layer ${layer} ${kind} ${unit} at ${tokenName(data, position)}`;
}

function edge(data, source, target) {
  return source === data.metric ? 0 : data.fromNodes[target * data.nodes.length + source];
}

function strongest(entries) {
  const sorted = entries.filter(({ weight }) => weight).sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
  return sorted.slice(0, MOST_NEIGHBOURS);
}

function neighbours(data, chosen) {
  const all = [...data.nodes.keys(), data.metric];
  const tokens = Array.from(rowOf(data.fromTokens, chosen, data.width), (weight, position) => ({ position, weight }));
  return {
    sources: strongest([...all.map((node) => ({ node, weight: edge(data, node, chosen) })), ...tokens]),
    targets: strongest(all.map((node) => ({ node, weight: edge(data, chosen, node) }))),
  };
}

/** Text tokens each have a column. Image tokens share one for each place in words, or one in all if those are many. */
function columnsOf(data, shown) {
  const positions = [...new Set(shown.map((node) => data.nodes[node].position))].sort((a, b) => a - b);
  const inPicture = (position) => data.prompt.findLast((part) => part.first <= position).isPicture;
  const places = new Set(positions.filter(inPicture).map((position) => tokenName(data, position)));
  const columns = new Map();
  for (const position of positions) {
    const isLumped = inPicture(position) && places.size > MOST_PICTURE_COLUMNS;
    const name = isLumped ? "the picture" : tokenName(data, position);
    const key = inPicture(position) ? name : position;
    columns.set(key, { name, positions: [...(columns.get(key)?.positions ?? []), position] });
  }
  return [...columns.values()];
}

function nodeButton(data, number, scale, choose) {
  const node = data.nodes[number];
  const label = node ? `${nodeName(data, number)}: effect ${signed(node.effect)}` : "the metric";
  const attributes = { type: "button", class: "node", "data-node": number, title: label, "aria-label": label };
  const button = element("button", attributes, node ? node.words.slice(0, 1).map(readable).join("") : data.explained);
  const colour = node ? scale.colour(node.effect) : "white";
  button.style.background = `linear-gradient(${colour}, ${colour}), white`;
  button.addEventListener("click", () => choose({ chosen: number }));
  return button;
}

/** Lays out these nodes, with the last layer at the top. Returns their buttons, by number. */
function layOut(data, shown, choose) {
  const top = largestSize(data.nodes.map((node) => node.effect));
  const scale = new Scale({ top, above: SUPPORTS, below: OPPOSES, format: signed, lowText: "", highText: "effect" });
  const columns = columnsOf(data, shown);
  const layers = [...new Set(shown.map((node) => data.nodes[node].layer))].sort((a, b) => b - a);
  const buttons = new Map([...shown, data.metric].map((number) => [number, nodeButton(data, number, scale, choose)]));
  const cell = (layer, { positions }) => {
    const here = shown.filter((n) => data.nodes[n].layer === layer && positions.includes(data.nodes[n].position));
    return element("div", {}, ...here.map((number) => buttons.get(number)));
  };
  byId("nodes").style.gridTemplateColumns = `36px repeat(${columns.length}, minmax(48px, auto))`;
  byId("nodes").replaceChildren(
    element("span", { class: "axis" }, "layer"),
    element("div", { style: "grid-column: 2 / -1; justify-content: end" }, buttons.get(data.metric)),
    ...layers.flatMap((layer) => [
      element("span", { class: "axis" }, `${layer}`),
      ...columns.map((each) => cell(layer, each)),
    ]),
    element("span", { class: "axis" }, "token"),
    ...columns.map(({ name }) => element("div", { class: "column" }, name)),
  );
  scale.drawLegend(byId("node-legend"));
  followArrows([...byId("nodes").querySelectorAll(".node")], 1, false);
  return buttons;
}

function drawEdges(buttons, chosen, near) {
  const origin = byId("nodes").getBoundingClientRect();
  const centre = (number) => {
    const box = buttons.get(number).getBoundingClientRect();
    return [box.x + box.width / 2 - origin.x, box.y + box.height / 2 - origin.y];
  };
  const lines = Object.values(near).flatMap((side) =>
    side
      .filter(({ node }) => buttons.has(node))
      .map(({ node, weight }) => {
        const stroke = `rgb(${(weight > 0 ? SUPPORTS : OPPOSES).join(" ")} / 0.6)`;
        const width = 1 + 4 * Math.abs(weight / side[0].weight);
        return shape("path", { d: `M${centre(chosen)}L${centre(node)}`, stroke, "stroke-width": width });
      }),
  );
  byId("edges").replaceChildren(...lines);
}

function neighbourLine(data, { node, position, weight }, choose) {
  if (node === undefined) return element("p", { class: "quiet" }, `${signed(weight)} ${tokenName(data, position)}`);
  const button = element("button", { type: "button", class: "ranked" }, `${signed(weight)} ${nodeName(data, node)}`);
  button.addEventListener("click", () => {
    choose({ chosen: node });
    byId("nodes").querySelector('[aria-pressed="true"]').focus();
  });
  return button;
}

function keptInWords(data, { count, lost }) {
  const most = data.lost.at(-1);
  const share =
    count < most.count && most.lost > 0 ? `, or ${percent(lost / most.lost)} of what all ${most.count} do` : "";
  const chance = [Math.min, Math.max].map((extreme) => signed(extreme(...data.lostByChance))).join(" to ");
  return `The metric is ${signed(data.baseline)}. Ablated together, these ${count} remove ${signed(lost)}${share}. ${most.count} random nodes remove ${chance}.`;
}

function factsInWords(data, chosen) {
  const node = data.nodes[chosen];
  if (!node) return `${data.explained} is ${signed(data.baseline)}.`;
  const words = node.words.length ? ` It promotes ${node.words.map(quoted).join(", ")}.` : "";
  return `Without it the metric loses ${signed(node.effect)}. Its activation is ${signed(node.activation)}.${words}`;
}

function accountInWords(data, chosen) {
  const parts = {
    "the graph's nodes": totalOver(rowOf(data.fromNodes, chosen, data.nodes.length), 0, data.nodes.length),
    tokens: totalOver(rowOf(data.fromTokens, chosen, data.width), 0, data.width),
    "pruned units": data.pruned[chosen],
    errors: data.errors[chosen],
    biases: data.biases[chosen],
  };
  const listed = Object.entries(parts).map(([name, part]) => `${signed(Number(part.toFixed(3)))} from ${name}`);
  return `Its input of ${signed(data.input[chosen])} is ${listed.join(", ")}.`;
}

function mapOf(data, chosen) {
  const values = rowOf(data.fromPositions, chosen, data.width);
  const onPictures = data.views.flatMap((view) => view.cells.map((cell) => values[cell.position]));
  const texts = { lowText: "lowers it", highText: "raises it" };
  const scale = new Scale({ top: largestSize(onPictures), above: SUPPORTS, below: OPPOSES, format: signed, ...texts });
  const textScale = new Scale({ ...scale, top: largestSize(values) });
  return { values, scale, textScale, describe: (position) => signed(values[position]) };
}

function startGraph() {
  const data = readGraph();
  const state = { chosen: data.metric, size: Math.min(1, data.lost.length - 1), opposing: false, view: 0, regions: [] };
  const prompt = new PromptView(data);
  const picture = data.views.length ? new PictureView(data, 0, choose) : null;
  let laidOut = "";
  let buttons = new Map();

  function choose(change) {
    Object.assign(state, change);
    const { count } = data.lost[state.size];
    const isOpposing = (node) => state.opposing && data.nodes[node].effect < 0;
    const shown = [...data.nodes.keys()].filter((node) => node < count || node === state.chosen || isOpposing(node));
    if (String(shown) !== laidOut) buttons = layOut(data, shown, choose);
    laidOut = String(shown);
    markChosen([...buttons.values()], [...buttons.keys()].indexOf(state.chosen));
    const near = neighbours(data, state.chosen);
    const map = mapOf(data, state.chosen);
    if ("chosen" in change) state.view = strongestRegion(data, map.values)?.view ?? state.view;
    for (const [side, entries] of Object.entries(near)) {
      byId(side).replaceChildren(...entries.map((entry) => neighbourLine(data, entry, choose)));
    }
    picture?.draw(state, map);
    if (picture) map.scale.drawLegend(byId("map-legend"));
    prompt.draw(data.runs[0], map);
    byId("size").value = state.size;
    byId("view").value = state.view;
    byId("kept").textContent = keptInWords(data, data.lost[state.size]);
    byId("summary").textContent = `Chosen: ${nodeName(data, state.chosen)}`;
    byId("facts").textContent = factsInWords(data, state.chosen);
    byId("account").textContent = accountInWords(data, state.chosen);
    drawEdges(buttons, state.chosen, near);
  }

  byId("size").append(...data.lost.map(({ count }, place) => element("option", { value: place }, `${count}`)));
  byId("size").addEventListener("change", (event) => choose({ size: Number(event.target.value) }));
  byId("opposing").addEventListener("change", (event) => choose({ opposing: event.target.checked }));
  byId("view").append(...data.views.map((view, number) => element("option", { value: number }, view.name)));
  byId("view").addEventListener("change", (event) => choose({ view: Number(event.target.value) }));
  byId("view-choice").hidden = data.views.length < 2;
  window.addEventListener("resize", () => choose({}));
  choose({ chosen: data.metric });
}

startGraph();
