// Elements, colours and legends. Text only ever enters the page as text nodes.

const SUPPORTS = [230, 97, 1];
const OPPOSES = [33, 102, 172];
const ATTENDED = [140, 60, 190];
const LIKELY = [0, 140, 110];
const STRONGEST_TINT = 0.72; // dark text stays readable on this
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function byId(id) {
  return document.getElementById(id);
}

function readable(text) {
  return text.replaceAll("\n", "↵").trim() || "␣";
}

function quoted(text) {
  return `“${readable(text)}”`;
}

function signed(value) {
  return `${value > 0 ? "+" : ""}${Number(value.toPrecision(3))}`;
}

function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

function largestSize(values) {
  return values.reduce((largest, value) => Math.max(largest, Math.abs(value) || 0), 0) || 1;
}

function indexOfLargest(values) {
  const orLowest = (value) => (Number.isNaN(value) ? -Infinity : value);
  return values.reduce((best, value, index) => (orLowest(value) > orLowest(values[best]) ? index : best), 0);
}

/** From clear at zero to a full colour at `top`. With `below`, negative values take that colour. */
class Scale {
  constructor({ top, above, below = null, format, lowText, highText }) {
    Object.assign(this, { top, above, below, format, lowText, highText });
  }

  colour(value, strongest = STRONGEST_TINT) {
    const strength = Math.min(1, Math.abs(value || 0) / this.top);
    return `rgb(${(value < 0 ? this.below : this.above).join(" ")} / ${strength * strongest})`;
  }

  drawLegend(legend, strongest = STRONGEST_TINT) {
    const low = this.below ? -this.top : 0;
    const stops = [low, (low + this.top) / 2, this.top].map((value) => this.colour(value, strongest));
    legend.replaceChildren(
      element("div", { class: "bar", style: `background: linear-gradient(to right, ${stops.join(", ")})` }),
      element("span", {}, `${this.format(low)} ${this.lowText}`),
      element("span", { class: "high" }, `${this.highText} ${this.format(this.top)}`),
    );
  }
}

/** Marks one of some buttons as chosen. Only that one is reached by the tab key. */
function markChosen(buttons, chosen) {
  buttons.forEach((button, index) => {
    button.setAttribute("aria-pressed", index === chosen);
    button.tabIndex = index === chosen ? 0 : -1;
  });
}

/** Lets the arrow keys choose among buttons that are laid out in rows of `across`. */
function followArrows(buttons, across, upwards) {
  buttons.forEach((button, index) => {
    button.addEventListener("keydown", (event) => {
      if (!ARROWS[event.key]) return;
      const [down, right] = ARROWS[event.key];
      const next = buttons[index + right + down * across * (upwards ? -1 : 1)];
      event.preventDefault();
      next?.click();
      next?.focus();
    });
  });
}
