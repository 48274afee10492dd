"""What an autoencoder's features respond to, and the words that they promote."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from PIL import ImageDraw, ImageOps
from PIL.Image import Image, new as new_image
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.dictionary import Dictionary
from vlmlens._activations.promoted import BROKEN, promoted_words, top_words
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, indices, integer
from vlmlens._dictionaries.shards import tokens_of
from vlmlens._dictionaries.trained import Features
from vlmlens._edits.features import without_features
from vlmlens._engine.plan import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.rows import Row
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._metrics.reading import final_states
from vlmlens._model.hooked import HookedVLM
from vlmlens._work.progress import progress

_N_DESCRIBED = 40
_ROWS_THAT_CHOOSE = 200
_N_WORDS = 8
_LEAST_LOSS = 0.01  # of probability
_SIDE = 240  # pixels of an example's picture
_CONTEXT = 8  # tokens


class Sighting(NamedTuple):
    """The token of one row on which a feature is strongest."""

    value: float
    row: int  # counted over all the data
    picture: Image | None
    box: tuple[float, ...] | None  # as shares of the picture's sides
    before: str
    token: str
    why_no_box: str = ""
    shading: Image | None = (
        None  # of the picture: white where the feature is as strong as here, and black where it is off
    )


@dataclass(frozen=True)
class Feature:
    """One entry of what `describe_features` returns."""

    number: int
    frequency: float
    """The share of the training tokens on which it is active, or for a published dictionary of the data's."""
    examples: list[Sighting]
    """Its strongest token in each of a few rows, with `value`, `row`, and a `picture` and `box` or else a `token`."""
    words: list[str]
    """The tokens that it promotes most, if any stand out from chance."""
    words_are_direct: bool
    """True if they are its direction, unembedded, and score higher than any word does for 19 random directions.

    Otherwise they lose at least 0.01 of probability when it is ablated in its strongest row.
    """
    about: str = ""
    """The model and the site."""


@torch.no_grad()
@default_device_set_aside
def describe_features(
    model: HookedVLM,
    sae: Any,
    data: Inputs | Iterable[Inputs],
    *,
    features: Features | None = None,
    n_examples: int = 6,
    memory: int | None = None,
) -> list[Feature]:
    """Find some features' strongest tokens, in data that is read once. `plots.feature_page` shows the result.

    `sae` is a `TrainedSae`, or any sae-lens autoencoder or transcoder. By default the features are 40 that are strong
    in a few of the first 200 rows and weak in the others, since those are the easiest to name.
    """
    own = Dictionary.of(sae).check(model)
    n_examples = integer(n_examples, "`n_examples`", minimum=1)

    def encoded(row: Inputs) -> tuple[Inputs, Tensor]:
        check_sweepable(model, row)
        row = row if own.site.kind.in_tower else model._encoded_if_possible(row)
        return row, own.encode(tokens_of(model, row, own.site, memory)).to_sparse()

    rows = (row for batch in ([data] if isinstance(data, Inputs) else data) for row in batch.chunks(1))
    read = map(encoded, progress("Reading features", rows, total=len(data) if isinstance(data, Inputs) else None))
    first = list(islice(read, _ROWS_THAT_CHOOSE if features is None else 1))
    if not first:
        raise ValueError("`data` has no rows. A generator can be read only once, so make a new one after training.")
    chosen = _notable([codes for _, codes in first]) if features is None else indices(features, own.size, "features")
    examples: dict[int, list[Sighting]] = {feature: [] for feature in chosen}
    strongest_rows: dict[int, Inputs] = {}
    n_active, n_tokens = torch.zeros(own.size), 0
    for number, (row, all_codes) in enumerate(chain(first, read)):
        codes = all_codes.to_dense()
        n_active, n_tokens = n_active + (codes != 0).sum(0), n_tokens + len(codes)
        codes = codes[:, list(examples)]
        entries, places = _entries(row, own.site)
        for (feature, best), values in zip(examples.items(), codes.T, strict=True):
            if values.max() > (best[-1].value if len(best) == n_examples else 0):
                best.append(
                    _example(torch.zeros(len(entries)).index_copy(0, torch.tensor(places), values), number, entries)
                )
                best[:] = heapq.nlargest(n_examples, best, key=lambda example: example.value)
                if best[0].row == number:
                    strongest_rows[feature] = row

    frequency = sae.frequency if getattr(sae, "n_tokens", 0) else n_active / n_tokens
    is_direct = own.output.kind.in_stream
    if is_direct:
        words = promoted_words(model, own.directions[list(examples)], _N_WORDS)
    else:
        budget = Budget.of(model.cfg, memory)
        lost = (
            _lost(model, own, each, strongest_rows.get(each), budget) for each in progress("Finding words", examples)
        )
        words = [top_words(model, each, _N_WORDS, _LEAST_LOSS) for each in lost]
    about = f"{model._name}, {own.site.hook_name(own.layer)}"
    return [
        Feature(feature, float(frequency[feature]), best, own_words, is_direct, about)
        for (feature, best), own_words in zip(examples.items(), words, strict=True)
    ]


def _notable(codes_by_row: list[Tensor]) -> list[int]:
    """The most frequent features mostly tell a token's place, and are alike in every row."""
    totals = torch.stack([codes.to_dense().clamp(min=0).sum(0) for codes in codes_by_row])
    strongest = totals.topk(min(6, len(totals)), dim=0).values
    concentration = strongest.sum(0) / totals.sum(0).clamp(min=1e-30)
    top = (strongest[(len(strongest) - 1) // 2] * concentration**2).topk(min(_N_DESCRIBED, totals.shape[1]))
    return top.indices[top.values > 0].tolist()


def _entries(row: Inputs, site: Site) -> tuple[Row, list[int]]:
    """The row on the site's own axis, and where the selected tokens lie in it."""
    (own,) = row.rows
    places = site.select(row)[0].nonzero()[:, 0]
    if site.kind.axis == "image_token":
        places = (own.image_index >= 0).nonzero()[places, 0]
    return own.as_patches() if site.kind.axis == "patch" else own, places.tolist()


def _example(values: Float[Tensor, " entry"], number: int, entries: Row) -> Sighting:
    value, place = float(values.max()), int(values.argmax())
    index = int(entries.image_index[place])
    if index < 0:
        is_text = entries.image_index < 0
        spelled = _in_context(entries.vocabulary, entries.ids[is_text].tolist(), int(is_text[:place].sum()))
        return Sighting(value, number, None, None, *spelled)
    picture = entries.pictures[index]
    image = picture.image
    is_shown = entries.image_index == index
    if footage := picture.footage:
        is_shown = entries.steps_of(index) == entries.steps_of(index)[place]
        image = footage.clip.frames[max(0, int(entries.steps_of(index)[place])) * footage.frames_a_step]
    box = entries.boxes[place] / torch.tensor(image.size * 2)
    small = ImageOps.contain(image, (_SIDE, _SIDE))
    if box.isfinite().all():
        shading = _shading(values[is_shown] / value, entries.boxes[is_shown] * small.width / image.width, small.size)
        return Sighting(value, number, small, tuple(box.tolist()), "", "", shading=shading)
    return Sighting(
        value, number, small, None, "", "", entries.placeless or "this token stands for no part of the picture"
    )


def _shading(shares: Float[Tensor, " entry"], boxes: Float[Tensor, "entry 4"], size: tuple[int, int]) -> Image:
    shading = new_image("L", size)
    brush = ImageDraw.Draw(shading)
    for entry in shares.argsort().tolist():
        if shares[entry] > 0 and boxes[entry].isfinite().all():
            brush.rectangle(boxes[entry].tolist(), fill=int(255 * shares[entry].sqrt()))
    return shading


def _in_context(vocabulary: Vocabulary, ids: list[int], place: int) -> tuple[str, str]:
    """The words before a token, and the token with any others that spell its character."""
    whole = [
        end
        for end in range(max(0, place - 3), min(len(ids), place + 4) + 1)
        if not vocabulary.decode(ids[max(0, end - 4) : end]).endswith(BROKEN)
    ]
    start = max((end for end in whole if end <= place), default=place)
    stop = min((end for end in whole if end > place), default=place + 1)
    return vocabulary.decode(ids[max(0, start - _CONTEXT) : start]).lstrip(BROKEN), vocabulary.decode(ids[start:stop])


def _lost(
    model: HookedVLM, sae: Dictionary, feature: int, row: Inputs | None, budget: Budget
) -> Float[Tensor, " vocab"]:
    """The next token's probabilities, less those with the feature ablated."""
    if row is None:
        return torch.zeros(model.cfg.d_vocab)
    plain = final_states(model, row, 1, budget)
    with model.edited(without_features(sae, [feature])):
        ablated = final_states(model, row, 1, budget)
    with_it, without = model.decoder.precise_logits(torch.cat([plain, ablated])[:, 0]).softmax(-1).cpu()
    return with_it - without
