// The numbers that packing.py wrote, and the questions that the views ask of them.

const FULL_SHARE = 65535;

function unpacked(text, Type) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new Type(bytes.buffer);
}

/** The entries of one row of a table that is stored flat. */
function rowOf(values, row, width) {
  return values.subarray(row * width, (row + 1) * width);
}

function totalAt(values, positions) {
  return positions.reduce((total, position) => total + values[position], 0);
}

class Lens {
  constructor(packed) {
    Object.assign(this, packed);
    this.guesses = unpacked(packed.guesses, Uint32Array);
    this.probabilities = unpacked(packed.probabilities, Uint16Array);
    this.places = new Map(packed.positions.map((position, place) => [position, place]));
  }

  /** The likeliest tokens at a position after a layer, each with its probability. */
  guessesAt(layer, position) {
    const row = this.layers.indexOf(layer) * this.positions.length + this.places.get(position);
    const probabilities = rowOf(this.probabilities, row, this.nGuesses);
    return Array.from(rowOf(this.guesses, row, this.nGuesses), (word, rank) => ({
      text: this.words[word],
      probability: probabilities[rank] / FULL_SHARE,
    }));
  }

  nearestLayer(layer) {
    return this.layers.reduce((best, own) => (Math.abs(own - layer) < Math.abs(best - layer) ? own : best));
  }
}

/** One answer. Heads are numbered layer by layer. */
class Run {
  constructor(packed, nAllHeads) {
    Object.assign(this, packed);
    this.nAllHeads = nAllHeads;
    this.saliency = unpacked(packed.saliency, Float32Array);
    this.heat = packed.heat && { ...packed.heat, values: unpacked(packed.heat.values, Float32Array) };
    this.directEffects = packed.directEffects && unpacked(packed.directEffects, Float32Array);
    this.pictureAttention = unpacked(packed.pictureAttention, Float32Array);
    this.attention = unpacked(packed.attention, Uint16Array);
    this.lenses = packed.lenses.map((lens) => new Lens(lens));
  }

  saliencyOf(word) {
    return rowOf(this.saliency, word, this.width);
  }

  /** A word's map of pixels in every view, one after another; or null. */
  heatOf(word) {
    return this.heat && rowOf(this.heat.values, word, this.heat.values.length / this.words.length);
  }

  /** Each head's attention to some positions together. It is NaN if the head's map was left out. */
  attentionTo(word, positions) {
    const totals = new Float32Array(this.nAllHeads).fill(NaN);
    this.keptHeads.forEach((head, place) => {
      const shares = rowOf(this.attention, place * this.words.length + word, this.width);
      totals[head] = totalAt(shares, positions) / FULL_SHARE;
    });
    return totals;
  }

  /** Null if the head's map was left out. */
  attentionOf(word, head) {
    const place = this.keptHeads.indexOf(head);
    if (place < 0) return null;
    const shares = rowOf(this.attention, place * this.words.length + word, this.width);
    return Float32Array.from(shares, (share) => share / FULL_SHARE);
  }

  directEffectsOf(word) {
    return this.directEffects && rowOf(this.directEffects, word, this.nAllHeads);
  }

  pictureAttentionOf(word) {
    return rowOf(this.pictureAttention, word, this.nAllHeads);
  }
}

function readData() {
  const data = JSON.parse(document.getElementById("data").textContent);
  return { ...data, runs: data.runs.map((run) => new Run(run, data.nLayers * data.nHeads)) };
}
