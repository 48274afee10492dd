"""A model set up for the studies, which encodes each distinct picture once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.values import Activations
from vlmlens.binding.stimuli.shapes import Scene, Stimulus
from vlmlens.binding.task import REQUEST, Question, Trial
from vlmlens.edits.changes import Edit
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.rows import Picture
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.identity import ModelIdentity
from vlmlens.runs.study import NotApplicableError, Options
from vlmlens.sweeps.generation import generate_grid

Label = TypeVar("Label", bound=Hashable)

NONE, BLANK = "no intervention", "blank image"


class Lab:
    """Pass one to several studies, in place of the model, and they share its encoded pictures."""

    def __init__(self, model: HookedVLM, *, split_images: bool = False) -> None:
        if not isinstance(model, HookedVLM):
            raise TypeError(f"A study takes a HookedVLM, not {type(model).__name__}; see from_pretrained.")
        self.split_images = split_images
        self.model = model if split_images else model.without_splitting()
        self._features: dict[str, Picture] = {}

    @classmethod
    def of(cls, model: "HookedVLM | Lab", options: Options) -> "Lab":
        split_images = options.get("split_images", False)
        lab = model if isinstance(model, Lab) else cls(model, split_images=split_images)
        if lab.split_images != split_images:
            raise ValueError(f"This Lab has split_images={lab.split_images}; pass the same to the study.")
        if lab.model.edits or lab.model.raw_hooks():
            raise ValueError("A study's results are filed under the plain model; remove its hooks and edits.")
        return lab

    def prepare(
        self, scenes: Sequence[Stimulus], text: str | list[str], prefill: str | list[str] | None = None
    ) -> Inputs:
        drawn = {scene: scene.draw() for scene in set(scenes)}
        texts = [text] * len(scenes) if isinstance(text, str) else text
        inputs = self.model.prepare(texts, [drawn[scene] for scene in scenes], prefill=prefill)
        known = {p.key: self._features.get(p.key, p) for p in inputs.pictures}
        rows = [replace(row, pictures=tuple(known[p.key] for p in row.pictures)) for row in inputs.rows]
        inputs = self.model.encode(Inputs.of(rows))
        self._features |= {p.key: p for p in inputs.pictures}
        return inputs

    def inputs(self, trials: Sequence[Trial]) -> Inputs:
        return self.prepare([trial.scene for trial in trials], REQUEST, [trial.stem for trial in trials])

    def answers(
        self, inputs: Inputs, edits: Mapping[str, Edit] | None = None, *, tokens: int = 5
    ) -> dict[str, list[str]]:
        """A few greedy words for each row, with no intervention and under each edit."""
        edits = {NONE: Edit(), **(edits or {})}
        return generate_grid(self.model, inputs, edits, max_new_tokens=tokens, stop=[".", ",", " and"])

    def blank_answers(
        self, like: Stimulus, text: str | list[str], prefill: list[str] | None = None, *, tokens: int = 5
    ) -> dict[str, list[str]]:
        """What the prompts alone give away: the answers to a white picture."""
        scenes = [Scene(max(like.draw().size))] * len(prefill or text)
        return {BLANK: self.answers(self.prepare(scenes, text, prefill), tokens=tokens)[NONE]}

    def describe(
        self, trials: Sequence[Trial], inputs: Inputs, edits: Mapping[str, Edit] | None = None
    ) -> dict[str, list[str]]:
        """`answers` and `blank_answers` for description trials."""
        return self.answers(inputs, edits) | self.blank_answers(trials[0].scene, REQUEST, [t.stem for t in trials])

    def ask(self, questions: Sequence[Question], edits: Mapping[str, Edit]) -> dict[str, list[str]]:
        """The same for questions, with room for an answer that is a sentence."""
        texts = [question.text for question in questions]
        inputs = self.prepare([question.scene for question in questions], texts)
        return self.answers(inputs, edits, tokens=16) | self.blank_answers(questions[0].scene, texts, tokens=16)

    def pooled(self, values: Float[Tensor, "row layer 1 *features"], activation: str) -> Activations:
        """Stored means over tokens, from every layer, as `collect` returned them."""
        return Activations(values, activation, tuple(range(values.shape[1])), None, ModelIdentity.of(self.model))

    def require_places(self) -> None:
        if reason := self.model.adapter.placeless:
            raise NotApplicableError(f"This study needs an object's own tokens, but {reason}.")

    def heads(self, count: int, *, of: int = 784) -> int:
        """The same share of this model's heads as `count` is of the paper's model, by default Qwen2-VL-7B."""
        return max(1, round(count / of * self.model.cfg.n_layers * self.model.cfg.n_heads))
