// The prompt and the answers, coloured like the picture.

function totalOver(values, first, stop) {
  return values.slice(first, stop).reduce((total, value) => total + value, 0);
}

/** Colours some tokens by their total on a map. A lens has no values for text. */
function tint(node, map, first, stop) {
  const shown = map && !map.wordAt;
  const total = shown ? totalOver(map.values, first, stop) : 0;
  node.style.backgroundColor = shown ? map.scale.colour(total) : "";
  node.title = [node.ariaLabel, shown && map.scale.format(total)].filter(Boolean).join(" ");
}

/** The template's markers would hide the user's words, so each is a dot that names itself on hover. */
function promptPart({ text, isPicture, isMarker }) {
  if (isMarker) return element("span", { class: "marker", role: "img", "aria-label": text }, "•");
  return element("span", isPicture ? { class: "picture-token" } : {}, text.replaceAll("\n", "↵"));
}

class PromptView {
  constructor(data) {
    this.parts = data.prompt;
    this.nodes = this.parts.map(promptPart);
    byId("prompt").append(...this.nodes);
  }

  draw(run, map) {
    this.parts.forEach(({ first, stop, isPicture }, index) => {
      tint(this.nodes[index], isPicture ? null : map, first, stop);
      this.nodes[index].classList.toggle("sink", !isPicture && run.sinks.includes(first));
    });
  }
}

class AnswerView {
  constructor(run, runNumber, choose) {
    this.run = run;
    this.buttons = run.words.map((word, number) => {
      const button = element("button", { type: "button", class: "word" }, readable(word.text));
      button.addEventListener("click", () => choose({ run: runNumber, word: number, position: null }));
      return button;
    });
    followArrows(this.buttons, 1, false);
    const words = element("p", { class: "tokens", role: "group", "aria-label": run.name }, ...this.buttons);
    byId("answers").append(element("div", { class: "line" }, element("span", { class: "label" }, run.name), words));
  }

  draw(chosen, map) {
    markChosen(this.buttons, chosen);
    this.run.words.forEach(({ query, size }, number) => {
      tint(this.buttons[number], number < chosen ? map : null, query + 1, query + 1 + size);
    });
  }
}
