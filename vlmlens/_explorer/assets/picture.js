// The picture, with a colour on each region.

const MOST_WORDS_ON_A_PICTURE = 150;

function centreOf({ box: [x0, y0, x1, y1] }) {
  return [(x0 + x1) / 2, (y0 + y1) / 2];
}

function rectangleOf({ box: [x0, y0, x1, y1] }) {
  return { x: x0, y: y0, width: x1 - x0, height: y1 - y0 };
}

function placeInWords(cell, [width, height]) {
  const [x, y] = centreOf(cell);
  const row = ["top", "middle", "bottom"][Math.floor((3 * y) / height)];
  const column = ["left", "centre", "right"][Math.floor((3 * x) / width)];
  return row === "middle" && column === "centre" ? "centre" : `${row} ${column}`;
}

function strongestCell(view, values) {
  return view.cells[indexOfLargest(view.cells.map((cell) => values[cell.position]))];
}

/** The nearest region in the direction of an arrow key. */
function neighbour(view, cell, [down, right]) {
  const [x, y] = centreOf(cell);
  const distances = view.cells.map((other) => {
    const [otherX, otherY] = centreOf(other);
    const ahead = (otherX - x) * right + (otherY - y) * down;
    return ahead > 0.5 ? -Math.hypot(otherX - x, otherY - y) : NaN;
  });
  return distances.every(Number.isNaN) ? cell : view.cells[indexOfLargest(distances)];
}

function outline(cell, dashes) {
  const line = { ...rectangleOf(cell), class: "outline" };
  return [
    shape("rect", { ...line, stroke: "white", "stroke-width": 5 }),
    shape("rect", { ...line, stroke: "black", "stroke-width": 2, "stroke-dasharray": dashes }),
  ];
}

function cellWord(cell, text, largest) {
  const [x, y] = centreOf(cell);
  const size = Math.min(largest, (1.7 * rectangleOf(cell).width) / Math.max(4, text.length));
  return shape("text", { x, y, class: "cell-word", "font-size": size }, text);
}

class PictureView {
  constructor(data, runNumber, choose) {
    this.data = data;
    this.run = data.runs[runNumber];
    this.choose = (cell) => choose({ run: runNumber, position: cell.position });
    this.svg = shape("svg", { tabindex: 0, role: "application" });
    this.svg.addEventListener("keydown", (event) => this.onKey(event));
    const caption = data.runs.length > 1 ? [element("figcaption", {}, this.run.name)] : [];
    byId("pictures").append(element("figure", {}, ...caption, this.svg));
  }

  onKey(event) {
    if (!ARROWS[event.key] || !this.view.cells.length) return;
    event.preventDefault();
    this.choose(this.chosen ? neighbour(this.view, this.chosen, ARROWS[event.key]) : this.view.cells[0]);
  }

  /** `map` is null for the bare picture. */
  draw(state, map) {
    this.view = this.data.views[state.view];
    this.chosen = this.view.cells.find((cell) => cell.position === state.position);
    const [width, height] = this.view.size;
    const filter = map && this.view.cells.length ? "saturate(0.25) contrast(0.75) brightness(1.25)" : "none";
    this.svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    this.svg.setAttribute("aria-label", `${this.run.name}: ${this.view.name}. Choose a region with the arrow keys.`);
    this.svg.replaceChildren(
      shape("image", { href: this.view.image, width, height, style: `filter: ${filter}` }),
      ...this.view.cells.map((cell) => this.region(cell, map)),
      ...(map ? this.marks(map) : []),
      ...(this.chosen ? outline(this.chosen, "4 3") : []),
    );
  }

  region(cell, map) {
    const fill = map ? map.scale.colour(map.values[cell.position]) : "transparent";
    const attributes = { ...rectangleOf(cell), class: "cell", fill, "data-position": cell.position };
    const region = shape("rect", attributes, ...(map ? [shape("title", {}, map.describe(cell.position))] : []));
    region.addEventListener("click", () => this.choose(cell));
    return region;
  }

  marks(map) {
    const { cells } = this.view;
    if (!cells.length) return [];
    const { width } = rectangleOf(cells[0]);
    const sinks = cells.filter((cell) => this.run.sinks.includes(cell.position));
    const crosses = sinks.map((cell) => cellWord(cell, "✕", width));
    if (!map.wordAt) return [...outline(strongestCell(this.view, map.values), "none"), ...crosses];
    const named = cells.length <= MOST_WORDS_ON_A_PICTURE ? cells : [];
    return [...named.map((cell) => cellWord(cell, map.wordAt(cell.position), width / 3.4)), ...crosses];
  }
}
