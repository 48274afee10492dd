// What each layer would say, for the chosen word or region.

function probabilityScale() {
  return new Scale({ top: 1, above: LIKELY, format: percent, lowText: "", highText: "probability" });
}

function guessCell({ text, probability }) {
  const attributes = { class: "guess", title: `${quoted(text)}: ${percent(probability)}` };
  const cell = element("span", attributes, element("bdi", {}, readable(text)), `${Math.round(100 * probability)}%`);
  cell.style.backgroundColor = probabilityScale().colour(probability);
  return cell;
}

class LensView {
  constructor(data, choose) {
    this.data = data;
    this.choose = choose;
    const names = data.runs[0].lenses.map((lens) => lens.name);
    byId("lens-method").append(...names.map((name, number) => element("option", { value: number }, name)));
    byId("lens-choice").hidden = names.length === 1;
    byId("lens-method").addEventListener("change", (event) => choose({ lens: Number(event.target.value) }));
    byId("back-to-word").addEventListener("click", () => {
      choose({ regions: [], mode: "saliency" });
      this.buttons.find((button) => button.tabIndex === 0).focus();
    });
    probabilityScale().drawLegend(byId("lens-legend"));
  }

  /** The buttons last while the layers do, so that the keyboard's focus stays on them. */
  layOut(layers) {
    if (String(layers) === String(this.layers)) return;
    this.layers = layers;
    this.buttons = layers.map((layer) => {
      const button = element("button", { type: "button", class: "layer", "data-layer": layer });
      button.addEventListener("click", () => this.choose({ layer, mode: "lens" }));
      return button;
    });
    followArrows(this.buttons, 1, true);
    byId("lens-rows").replaceChildren(...[...this.buttons].reverse());
  }

  draw(state, run, word) {
    const lens = run.lenses[state.lens];
    const region = state.regions.at(-1);
    const position = region ?? run.words[word].query;
    byId("lens-method").value = state.lens;
    this.layOut(lens.layers);
    lens.layers.forEach((layer, place) => {
      const number = element("span", { class: "axis" }, element("span", { class: "unseen" }, "layer "), `${layer}`);
      this.buttons[place].replaceChildren(number, ...lens.guessesAt(layer, position).map(guessCell));
    });
    markChosen(this.buttons, lens.layers.indexOf(lens.nearestLayer(state.layer)));
    const subject =
      region === undefined ? `when ${quoted(run.words[word].text)} was begun` : "at the region last chosen";
    const whose = this.data.runs.length > 1 ? ` (${run.name.toLowerCase()})` : "";
    byId("lens-subject").textContent = `The ${lens.name}'s best guesses ${subject}${whose}, by layer.`;
    byId("back-to-word").hidden = region === undefined;
  }
}
