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

/** The strongest region of all the views, with its view; or null if none is above zero. */
function strongestRegion(data, values) {
  const regions = data.views.flatMap((view, number) => view.cells.map((cell) => ({ view: number, cell })));
  const strongest = regions[indexOfLargest(regions.map(({ cell }) => values[cell.position]))];
  return strongest && values[strongest.cell.position] > 0 ? strongest : null;
}

/** What the processor cropped away, as a path with a hole; or null. */
function unseenPart({ cells, size: [width, height] }) {
  const [x0, y0, x1, y1] = [Math.min, Math.min, Math.max, Math.max].map((extreme, side) =>
    cells.reduce((found, { box }) => extreme(found, box[side]), cells[0]?.box[side]),
  );
  if (!cells.length || Math.max(x0, y0, width - x1, height - y1) < 1) return null;
  return `M0 0H${width}V${height}H0Z M${x0} ${y0}H${x1}V${y1}H${x0}Z`;
}

function heatImage({ values, side, scale }, number, [width, height]) {
  const canvas = element("canvas", { width: side, height: side });
  const brush = canvas.getContext("2d");
  rowOf(values, number, side * side).forEach((value, place) => {
    brush.fillStyle = scale.colour(value);
    brush.fillRect(place % side, Math.floor(place / side), 1, 1);
  });
  return shape("image", { href: canvas.toDataURL(), width, height, preserveAspectRatio: "none", class: "heat" });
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
    this.choose = ({ position }, adds) => {
      const others = adds ? this.regions.filter((other) => other !== position) : [];
      choose({ run: runNumber, regions: [...others, position], headMeasure: "regions" });
    };
    this.svg = shape("svg", { tabindex: 0, role: "application" });
    this.svg.addEventListener("keydown", (event) => this.onKey(event));
    const caption = data.runs.length > 1 ? [element("figcaption", {}, this.run.name)] : [];
    byId("pictures").append(element("figure", {}, ...caption, this.svg));
  }

  onKey(event) {
    if (!ARROWS[event.key] || !this.view.cells.length) return;
    event.preventDefault();
    this.choose(
      this.chosen ? neighbour(this.view, this.chosen, ARROWS[event.key]) : this.view.cells[0],
      event.shiftKey,
    );
  }

  /** `map` is null for the bare picture. */
  draw(state, map) {
    this.view = this.data.views[state.view];
    this.regions = state.regions;
    this.chosen = this.view.cells.find((cell) => cell.position === state.regions.at(-1));
    const chosen = this.view.cells.filter((cell) => state.regions.includes(cell.position));
    const unseen = unseenPart(this.view);
    const [width, height] = this.view.size;
    const filter =
      map && (map.heat || this.view.cells.length) ? "saturate(0.25) contrast(0.75) brightness(1.25)" : "none";
    this.svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    this.svg.setAttribute("aria-label", `${this.run.name}: ${this.view.name}. Choose a region with the arrow keys.`);
    this.svg.replaceChildren(
      shape("image", { href: this.view.image, width, height, style: `filter: ${filter}` }),
      ...(map?.heat ? [heatImage(map.heat, state.view, this.view.size)] : []),
      ...(unseen
        ? [shape("path", { d: unseen, class: "cropped" }, shape("title", {}, "The model never saw this"))]
        : []),
      ...this.view.cells.map((cell) => this.region(cell, map)),
      ...chosen.flatMap((cell) => outline(cell, "4 3")),
      ...(map ? this.marks(map, chosen) : []),
    );
  }

  region(cell, map) {
    const fill = map && !map.heat ? map.scale.colour(map.values[cell.position]) : "transparent";
    const attributes = { ...rectangleOf(cell), class: "cell", fill, "data-position": cell.position };
    const region = shape("rect", attributes, ...(map ? [shape("title", {}, map.describe(cell.position))] : []));
    region.addEventListener("click", (event) => this.choose(cell, event.shiftKey || event.ctrlKey || event.metaKey));
    return region;
  }

  marks(map, chosen) {
    const { cells } = this.view;
    if (!cells.length) return [];
    const { width } = rectangleOf(cells[0]);
    const sinks = cells.filter((cell) => this.run.sinks.includes(cell.position));
    const crosses = sinks.map((cell) => cellWord(cell, "✕", width));
    if (!map.wordAt) {
      const strongest = strongestRegion(this.data, map.values)?.cell;
      return [...(cells.includes(strongest) ? outline(strongest, "none") : []), ...crosses];
    }
    const word = (cell) => map.wordAt(cell.position);
    if (cells.length <= MOST_WORDS_ON_A_PICTURE) {
      return [...cells.map((cell) => cellWord(cell, word(cell), width / 3.4)), ...crosses];
    }
    const size = this.view.size[0] / 30;
    return [...crosses, ...chosen.map((cell) => filled(cellWord(cell, word(cell), size), { "font-size": size }, []))];
  }
}
