// The prompt and the answers, coloured like the picture.

const LEAST_SHARE_PRINTED = 0.01;

function totalOver(values, first, stop) {
  return values.slice(first, stop).reduce((total, value) => total + value, 0);
}

/** Colours some tokens by their total on a map, and prints a share of attention. A lens has no values for text. */
function tint(node, map, total) {
  const shown = map && !map.wordAt;
  node.style.backgroundColor = shown ? map.textScale.colour(total) : "";
  node.title = [node.ariaLabel, shown && map.scale.format(total)].filter(Boolean).join(" ");
  node.dataset.share = shown && map.isAttention && total >= LEAST_SHARE_PRINTED ? percent(total) : "";
}

/** The template's markers would hide the user's words, so each is a dot that names itself on hover. */
function promptPart({ text, isPicture, isMarker }) {
  if (isMarker) return element("span", { class: "marker", role: "img", "aria-label": text }, "•");
  return element("span", isPicture ? { class: "picture-token" } : {}, text.replaceAll("\n", "↵"));
}

/** Where all of one head's attention went. The parts add up to 100%. */
function attentionAccount(data, state, values) {
  const inViews = data.views.map((view) =>
    totalAt(
      values,
      view.cells.map((cell) => cell.position),
    ),
  );
  const over = (isWanted) =>
    data.prompt.filter(isWanted).reduce((sum, { first, stop }) => sum + totalOver(values, first, stop), 0);
  const regions = totalOver(inViews, 0, inViews.length);
  const parts = {
    "this view": inViews[state.view],
    "other views": regions - inViews[state.view],
    [data.placeless ? "the picture" : "markers inside the picture"]: over((part) => part.isPicture) - regions,
    "the template's markers": over((part) => part.isMarker),
    "the prompt's text": over((part) => !part.isPicture && !part.isMarker),
    "the answer": totalOver(values, data.prompt.at(-1).stop, values.length),
  };
  const listed = Object.entries(parts).filter(([, share]) => share >= 0.0005);
  return `Its attention: ${listed.map(([name, share]) => `${name} ${percent(share)}`).join(", ")}.`;
}

class PromptView {
  constructor(data) {
    this.parts = data.prompt;
    this.nodes = this.parts.map(promptPart);
    byId("prompt").append(...this.nodes);
  }

  draw(run, map) {
    this.parts.forEach(({ first, stop, isPicture }, index) => {
      const shown = isPicture && !map?.isAttention ? null : map;
      tint(this.nodes[index], shown, shown && totalOver(map.values, first, stop));
      this.nodes[index].classList.toggle("sink", !isPicture && run.sinks.includes(first));
    });
  }
}

class AnswerView {
  constructor(run, runNumber, choose) {
    this.run = run;
    this.buttons = run.words.map((word, number) => {
      const button = element("button", { type: "button", class: "word" }, readable(word.text));
      button.addEventListener("click", () => choose({ run: runNumber, word: number }));
      return button;
    });
    followArrows(this.buttons, 1, false);
    const ending = run.isCut ? [element("span", { class: "quiet cut" }, " … cut off at the limit of tokens")] : [];
    const words = element("p", { class: "tokens", role: "group", "aria-label": run.name }, ...this.buttons, ...ending);
    byId("answers").append(element("div", { class: "line" }, element("span", { class: "label" }, run.name), words));
  }

  draw(chosen, map) {
    markChosen(this.buttons, chosen);
    this.run.words.forEach(({ query, size }, number) => {
      const shown = number < chosen ? map : null;
      tint(this.buttons[number], shown, shown && totalOver(map.values, query + 1, query + 1 + size));
    });
  }
}
