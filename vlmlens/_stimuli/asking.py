"""Putting the papers' trials to a model, and fitting their head counts to it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import Activations, Edit, HookedVLM, Inputs, Site
from vlmlens._activations.values import stacked_with_gaps
from vlmlens._conversion import integer
from vlmlens._model.identity import ModelIdentity
from vlmlens._stimuli.description import REQUEST, Question, Trial
from vlmlens.runs import NotApplicableError
from vlmlens.tasks import Item, Lab

PAPERS_HEADS = 784  # in Qwen2-VL-7B

_A_SENTENCE = 24  # tokens


def trial_inputs(lab: Lab, trials: Sequence[Trial]) -> Inputs:
    """Encoded inputs for description trials."""
    return lab.prepare([trial.scene for trial in trials], REQUEST, [trial.stem for trial in trials])


def descriptions(
    lab: Lab, trials: Sequence[Trial], inputs: Inputs, edits: Mapping[Any, Edit] | None = None
) -> dict[Any, list[str]]:
    """`answers` and `blank_answers` for description trials, with room for the longest name in each scene."""
    scenes = [trial.scene for trial in trials]
    tokens = [room_for_a_name(lab.model, scene.items) for scene in scenes]
    stems = [trial.stem for trial in trials]
    return lab.answers(inputs, edits, tokens=tokens) | lab.blank_answers(scenes, REQUEST, stems, tokens=tokens)


def replies_to(lab: Lab, questions: Sequence[Question], edits: Mapping[Any, Edit]) -> dict[Any, list[str]]:
    """The same for questions, with room for an answer that is a sentence."""
    scenes = [question.scene for question in questions]
    texts = [question.text for question in questions]
    answers = lab.answers(lab.prepare(scenes, texts), edits, tokens=_A_SENTENCE, stop=["."])
    return answers | lab.blank_answers(scenes, texts, tokens=_A_SENTENCE, stop=["."])


def as_pooled(lab: Lab, values: Float[Tensor, "row layer 1 *features"], activation: str) -> Activations:
    """Stored means over tokens, from every layer, as `collect` returned them."""
    site = Site(activation)
    layers = tuple(site.layers_with_it(lab.model))
    shapes = tuple(site.kind.shape(lab.model.cfg, layer=layer) for layer in layers)
    uneven_shapes = shapes if len(set(shapes)) > 1 else None
    return Activations(values, activation, layers, None, identity=ModelIdentity.of(lab.model), shapes=uneven_shapes)


def zero_filled(lab: Lab, values: Float[Tensor, "row layer token head d_head"], activation: str) -> Tensor:
    """Stored values from every layer, with 0 and not NaN where a layer's heads are fewer or narrower."""
    ones = as_pooled(lab, torch.ones_like(values[:1, :, :1]), activation)
    return values.masked_fill(stacked_with_gaps([ones.in_layer(layer) for layer in ones.layers]).isnan(), 0)


def require_places(lab: Lab) -> None:
    if reason := lab.model.adapter.placeless:
        raise NotApplicableError(f"This study needs an object's own tokens, but {reason}.")


def scaled_heads(lab: Lab, count: int, *, of: int = PAPERS_HEADS) -> int:
    """The same share of this model's heads as `count` is of the paper's model, by default Qwen2-VL-7B."""
    return same_share(count, sum(head_counts_by_layer(lab)), of)


def head_counts_by_layer(lab: Lab) -> list[int]:
    return [sizes.n_heads for sizes in lab.model.cfg.layers]


def room_for_a_name(model: HookedVLM, items: Iterable[Item]) -> int:
    """Enough tokens to write any of the objects' names, and the token that shows it to be whole."""
    lengths = [len(model._prompter.vocabulary.encode_after("a", f" {item.name}")) for item in items]
    return max([4, *lengths]) + 1


def same_share(count: int, n_heads: int, of: int = PAPERS_HEADS) -> int:
    return max(1, round(integer(count, "A number of heads") / of * n_heads))
