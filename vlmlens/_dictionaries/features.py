"""What an autoencoder's features respond to, and the words that they promote."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize, pad

from vlmlens._activations.budget import Budget
from vlmlens._conversion import default_device_set_aside, indices, integer
from vlmlens._dictionaries.shards import tokens_of
from vlmlens._dictionaries.trained import Features, TrainedSae
from vlmlens._engine.plan import check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.rows import Row
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._metrics.reading import final_states
from vlmlens._model.hooked import HookedVLM
from vlmlens._work.progress import progress

_N_DESCRIBED = 40
_COMMON = 0.1  # a feature that is active on more of the tokens says little about any
_N_WORDS = 8
_RANDOM_DIRECTIONS = 19  # so that one more beats them all once in 20
_LEAST_LOSS = 0.01  # of probability
_BROKEN = "\ufffd"  # what a part of a character decodes to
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


@dataclass(frozen=True)
class Feature:
    """One entry of what `describe_features` returns."""

    number: int
    frequency: float
    """The share of the training tokens on which it is active."""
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
    sae: TrainedSae,
    data: Inputs | Iterable[Inputs],
    *,
    features: Features | None = None,
    n_examples: int = 6,
    memory: int | None = None,
) -> list[Feature]:
    """Find some features' strongest tokens, in data that is read once. `plots.feature_page` shows the result.

    By default the features are the 40 with the largest frequency × largest value, among those active on under a tenth
    of the tokens.
    """
    sae.identity.check(model, "This autoencoder")
    n_examples = integer(n_examples, "`n_examples`", minimum=1)
    chosen = _notable(sae) if features is None else indices(features, len(sae.frequency), "features")
    examples: dict[int, list[Sighting]] = {feature: [] for feature in chosen}
    strongest_rows: dict[int, Inputs] = {}
    rows = (row for batch in ([data] if isinstance(data, Inputs) else data) for row in batch.chunks(1))
    total = len(data) if isinstance(data, Inputs) else None
    number = -1
    for number, row in enumerate(progress("Reading features", rows, total=total)):
        check_sweepable(model, row)
        row = row if sae.site.kind.in_tower else model._encoded_if_possible(row)
        values, tokens = sae.encode(tokens_of(model, row, sae.site, memory))[:, list(examples)].max(0)
        entries, places = _entries(row, sae)
        for (feature, best), value, token in zip(examples.items(), values.tolist(), tokens.tolist(), strict=True):
            if value > (best[-1].value if len(best) == n_examples else 0):
                best.append(_example(value, number, entries, places[token]))
                best[:] = heapq.nlargest(n_examples, best, key=lambda example: example.value)
                if best[0].row == number:
                    strongest_rows[feature] = row

    if number < 0:
        raise ValueError("`data` has no rows. A generator can be read only once, so make a new one after training.")
    is_direct = sae.site.kind.in_stream
    budget = Budget.of(model.cfg, memory)
    least = _by_chance(model) if is_direct else _LEAST_LOSS
    about = f"{model._name}, {sae.site.hook_name(*sae.site.heads_by_layer(model))}"
    described = []
    for feature, best in progress("Finding words", examples.items(), unit="feature"):
        promoted = (
            _unembedded(model, sae.sae.W_dec[feature, None])[0]
            if is_direct
            else _lost(model, sae, feature, strongest_rows.get(feature), budget)
        )
        top = promoted.topk(_N_WORDS)
        words = model._prompter.vocabulary.pieces(top.indices[top.values > least].tolist())
        words = [word for word in words if _BROKEN not in word]
        described.append(Feature(feature, float(sae.frequency[feature]), best, words, is_direct, about))
    return described


def _notable(sae: TrainedSae) -> list[int]:
    merit = sae.frequency * sae.largest
    merit = merit.where(sae.frequency < _COMMON, merit * 1e-9)
    top = merit.topk(min(_N_DESCRIBED, len(merit)))
    return top.indices[top.values > 0].tolist()


def _entries(row: Inputs, sae: TrainedSae) -> tuple[Row, list[int]]:
    """The row on the site's own axis, and where the selected tokens lie in it."""
    (own,) = row.rows
    places = sae.site.select(row)[0].nonzero()[:, 0]
    if sae.site.kind.axis == "image_token":
        places = (own.image_index >= 0).nonzero()[places, 0]
    return own.as_patches() if sae.site.kind.axis == "patch" else own, places.tolist()


def _example(value: float, number: int, entries: Row, place: int) -> Sighting:
    index = int(entries.image_index[place])
    if index < 0:
        is_text = entries.image_index < 0
        spelled = _in_context(entries.vocabulary, entries.ids[is_text].tolist(), int(is_text[:place].sum()))
        return Sighting(value, number, None, None, *spelled)
    picture = entries.pictures[index]
    image = picture.image
    if footage := picture.footage:
        image = footage.clip.frames[max(0, int(entries.steps_of(index)[place])) * footage.frames_a_step]
    box = entries.boxes[place] / torch.tensor(image.size * 2)
    small = ImageOps.contain(image, (_SIDE, _SIDE))
    if box.isfinite().all():
        return Sighting(value, number, small, tuple(box.tolist()), "", "")
    return Sighting(
        value, number, small, None, "", "", entries.placeless or "this token stands for no part of the picture"
    )


def _in_context(vocabulary: Vocabulary, ids: list[int], place: int) -> tuple[str, str]:
    """The words before a token, and the token with any others that spell its character."""
    whole = [
        end
        for end in range(max(0, place - 3), min(len(ids), place + 4) + 1)
        if not vocabulary.decode(ids[max(0, end - 4) : end]).endswith(_BROKEN)
    ]
    start = max((end for end in whole if end <= place), default=place)
    stop = min((end for end in whole if end > place), default=place + 1)
    return vocabulary.decode(ids[max(0, start - _CONTEXT) : start]).lstrip(_BROKEN), vocabulary.decode(ids[start:stop])


def _unembedded(model: HookedVLM, directions: Float[Tensor, "direction d_model"]) -> Float[Tensor, "direction vocab"]:
    scaled = pad(model.ln_final.centered(directions) * model.ln_final.weight.float().cpu(), (0, 0, 0, 1))
    logits = model.decoder.precise_logits(scaled.to(model.dtype)).cpu()
    changes = logits[:-1] - logits[-1]
    return changes - changes.mean(1, keepdim=True)


def _by_chance(model: HookedVLM) -> float:
    """Any direction has a top word, so a feature's must score higher than those of random ones."""
    directions = torch.randn(_RANDOM_DIRECTIONS, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    return float(_unembedded(model, normalize(directions, dim=1)).max())


def _lost(
    model: HookedVLM, sae: TrainedSae, feature: int, row: Inputs | None, budget: Budget
) -> Float[Tensor, " vocab"]:
    """The next token's probabilities, less those with the feature ablated."""
    if row is None:
        return torch.zeros(model.cfg.d_vocab)
    plain = final_states(model, row, 1, budget)
    with model.edited(sae.ablate(feature)):
        ablated = final_states(model, row, 1, budget)
    with_it, without = model.decoder.precise_logits(torch.cat([plain, ablated])[:, 0]).softmax(-1).cpu()
    return with_it - without
