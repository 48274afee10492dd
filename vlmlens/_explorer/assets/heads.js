// The grid of heads, with the last layer at the top.

const MOST_HEAD_NUMBERS = 12;
const MOST_LAYER_NUMBERS = 16;
const HEADS_RANKED = 3;

function headName(data, head) {
  return `layer ${Math.floor(head / data.nHeads)}, head ${head % data.nHeads}`;
}

function axisNumber(index, count, most) {
  return element("span", { class: "axis", "aria-hidden": true }, index % Math.ceil(count / most) ? "" : `${index}`);
}

class HeadsView {
  constructor(data, choose) {
    this.data = data;
    const { nLayers, nHeads } = data;
    const chooseHead = (head) => choose({ head, layer: Math.floor(head / nHeads), mode: "attention" });
    this.buttons = Array.from({ length: nLayers * nHeads }, (_, head) => {
      const button = element("button", { type: "button", class: "head", "data-head": head });
      button.addEventListener("click", () => chooseHead(head));
      return button;
    });
    this.ranked = Array.from({ length: HEADS_RANKED }, () => {
      const button = element("button", { type: "button", class: "ranked" });
      button.addEventListener("click", () => chooseHead(Number(button.value)));
      return button;
    });
    byId("head-ranking").append(...this.ranked);
    followArrows(this.buttons, nHeads, true);
    const grid = byId("head-grid");
    grid.style.gridTemplate = `auto repeat(${nLayers}, minmax(5px, 26px)) auto / 30px repeat(${nHeads}, minmax(5px, 1fr))`;
    grid.append(element("span", { class: "axis" }, "layer"), element("span", { style: "grid-column: 2 / -1" }));
    for (let layer = nLayers - 1; layer >= 0; layer--) {
      grid.append(
        axisNumber(layer, nLayers, MOST_LAYER_NUMBERS),
        ...this.buttons.slice(layer * nHeads, (layer + 1) * nHeads),
      );
    }
    const numbers = Array.from({ length: nHeads }, (_, head) => axisNumber(head, nHeads, MOST_HEAD_NUMBERS));
    grid.append(element("span", { class: "axis" }, "head"), ...numbers);
    byId("head-measure").addEventListener("change", (event) => choose({ headMeasure: event.target.value }));
  }

  draw(state, run, word) {
    const effects = run.directEffectsOf(word);
    const attention = run.pictureAttentionOf(word);
    const regional = state.regions.length ? run.attentionTo(word, state.regions) : null;
    const measures = { effect: effects, attention, regions: regional };
    const measure = measures[state.headMeasure] ? state.headMeasure : effects ? "effect" : "attention";
    const values = measures[measure];
    const scale =
      measure === "effect" ? effectScale(effects) : attentionScale(measure === "regions" ? largestSize(values) : 1);
    byId("head-measure").value = measure;
    for (const option of byId("head-measure").options) option.disabled = !measures[option.value];
    this.rank(values, scale, measure === "regions" && run.keptHeads.length < run.nPatterns);
    this.buttons.forEach((button, head) => {
      const isAbsent = Number.isNaN(values[head]);
      button.classList.toggle("absent", isAbsent);
      button.style.backgroundColor = scale.colour(values[head], 1);
      button.title = `${headName(this.data, head)}: ${isAbsent ? "none" : scale.format(values[head])}`;
      button.setAttribute("aria-label", button.title);
    });
    markChosen(this.buttons, state.head);
    scale.drawLegend(byId("head-legend"), 1);
    byId("head-reading").textContent = this.reading(state.head, run.words[word], effects, attention);
  }

  rank(values, scale, isPartial) {
    const heads = [...values.keys()].filter((head) => !Number.isNaN(values[head]));
    heads.sort((first, second) => values[second] - values[first]);
    byId("ranking-label").textContent = isPartial ? "Highest of those whose maps this page holds:" : "Highest:";
    this.ranked.forEach((button, rank) => {
      button.hidden = rank >= heads.length;
      button.value = heads[rank];
      button.textContent = button.hidden
        ? ""
        : `${headName(this.data, heads[rank])}: ${scale.format(values[heads[rank]])}`;
    });
  }

  reading(head, word, effects, attention) {
    const facts = [];
    if (effects && !Number.isNaN(effects[head])) {
      facts.push(`adds ${signed(effects[head])} to the logit of ${quoted(word.firstToken)}`);
    }
    if (Number.isNaN(attention[head])) facts.push("has no attention pattern (hatched)");
    else facts.push(`gives the picture ${percent(attention[head])} of its attention`);
    const note = effects ? "" : " The edit writes past the heads, so their pushes are not shown.";
    return `The chosen head (${headName(this.data, head)}) ${facts.join(", and ")}.${note}`;
  }
}

function effectScale(effects) {
  const top = largestSize(effects);
  return new Scale({ top, above: SUPPORTS, below: OPPOSES, format: signed, lowText: "away", highText: "towards" });
}

function attentionScale(top) {
  return new Scale({ top, above: ATTENDED, format: percent, lowText: "", highText: "share of attention" });
}
