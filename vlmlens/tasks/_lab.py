"""A model set up for studies, which preprocesses and encodes each distinct picture once."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache
from torch import Tensor

from vlmlens._conversion import default_device_set_aside, is_column, listed
from vlmlens._edits.changes import Edit
from vlmlens._edits.controls import Treatment
from vlmlens._engine.generation import generate
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.images import load_image
from vlmlens._inputs.messages import conversations
from vlmlens._inputs.originals import Original
from vlmlens._inputs.pictures import Processed, processed_image
from vlmlens._inputs.rows import Encoder, Picture
from vlmlens._model.feature_store import FeatureStore
from vlmlens._model.generation import Ending
from vlmlens._model.hooked import HookedVLM
from vlmlens.tasks._scenes import Scene, Stimulus

_BYTES_HELD = 2**30  # of preprocessed pictures, and as many again of features
_AFTER_A_PHRASE = (".", ",", " and")


class _Encoded(NamedTuple):
    features: Tensor
    encoder: Encoder | None


class Lab:
    """Pass one to several studies, in place of the model, and they share its encoded pictures.

    It holds up to 1 GiB of preprocessed pictures and 1 GiB of features in memory. With `features`, a folder or a
    `FeatureStore`, features are also kept on disk between runs.
    """

    def __init__(
        self,
        model: HookedVLM,
        *,
        split_images: bool = False,
        features: FeatureStore | str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(model, HookedVLM):
            raise TypeError(f"A study takes a HookedVLM, not {type(model).__name__}; see from_pretrained.")
        self.split_images = split_images
        self.model = model if split_images else model.without_splitting()
        self._store = _as_store(features)
        self._processed: LRUCache[str, Processed] = LRUCache(_BYTES_HELD, _processed_bytes)
        self._encoded: LRUCache[str, _Encoded] = LRUCache(_BYTES_HELD, _encoded_bytes)
        self._ahead: list[Future[dict[str, Processed]]] = []

    @classmethod
    def of(cls, model: "HookedVLM | Lab", options: Mapping[str, Any]) -> "Lab":
        """The lab for a study that was given either a model or a lab."""
        split_images = bool(options.get("split_images", False))
        lab = model if isinstance(model, Lab) else cls(model, split_images=split_images)
        if lab.split_images != split_images:
            raise ValueError(f"This Lab has split_images={lab.split_images}; pass the same to the study.")
        if lab.model.edits or lab.model.raw_hooks():
            raise ValueError("A study's results are filed under the plain model; remove its hooks and edits.")
        lab._store = _as_store(options.get("features")) or lab._store
        return lab

    @default_device_set_aside
    def prepare(
        self, scenes: Sequence[Stimulus], text: str | list[str], prefill: str | list[str] | None = None
    ) -> Inputs:
        """Encoded inputs with one row for each scene. A scene is anything hashable whose `draw()` gives an image."""
        drawn = {scene: scene.draw() for scene in dict.fromkeys(scenes)}
        texts = [text] * len(scenes) if isinstance(text, str) else text
        return self.encoded(self._preprocessed(texts, [drawn[scene] for scene in scenes], prefill))

    @default_device_set_aside
    def _preprocessed(self, texts: list[str], images: list[Any], prefill: str | list[str] | None = None) -> Inputs:
        """Like `HookedVLM.prepare` for a batch, reusing the pictures that are held."""
        while len(self._ahead) > 1:  # the newest is for the chunk after this one
            for key, processed in self._ahead.pop(0).result().items():
                self._processed[key] = processed
        return self.model._prompter.prepare(conversations(texts, images, prefill), known=self._processed)

    @default_device_set_aside
    def encoded(self, inputs: Inputs) -> Inputs:
        """Like `HookedVLM.encode`, reusing the features that are held or stored."""
        remembered = inputs._with_pictures(self._with_features)
        inputs = self.model.encode(remembered, store=self._store)
        for picture in inputs.pictures:
            assert picture.features is not None
            self._encoded[picture.key] = _Encoded(picture.features, picture.encoder)
        return inputs

    def ahead(self, trials: Sequence[Any]) -> Callable[[range], None]:
        """For `Run.stage(prepare=...)`: preprocesses the next trials' pictures while the accelerator works.

        Each trial is a scene, or has a `scene` or several `scenes`.
        """

        def start(chunk: range) -> None:
            scenes = [scene for index in chunk for scene in _scenes_of(trials[index])]
            worker = ThreadPoolExecutor(1)
            self._ahead.append(worker.submit(self._preprocess, dict.fromkeys(scenes), set(self._processed)))
            worker.shutdown(wait=False)

        return start

    @default_device_set_aside
    def answers(
        self,
        inputs: Inputs,
        edits: Mapping[Any, Edit] | None = None,
        *,
        tokens: int | Sequence[int] = 5,
        stop: Sequence[str] = _AFTER_A_PHRASE,
    ) -> dict[Any, list[str]]:
        """A few greedy words for each row, with no intervention and under each edit. `tokens` may differ by row."""
        edits = {Treatment.NONE: Edit(), **(edits or {})}
        limits: list[Any] = listed(tokens) if is_column(tokens) else [tokens] * len(inputs)
        if len(limits) != len(inputs):
            raise ValueError(f"There are {len(limits)} limits in `tokens` for {len(inputs)} rows.")
        found = {label: [""] * len(inputs) for label in edits}
        ending = Ending.of(self.model, stop)
        for limit in dict.fromkeys(limits):
            rows = [row for row, row_limit in enumerate(limits) if row_limit == limit]
            job = Job.of(self.model, inputs._chunk(rows), metric=NO_METRIC)
            for label, written in generate(job, edits, limit, ending).items():
                for row, ids in zip(rows, written, strict=True):
                    found[label][row] = ending.text(ids)
        return found

    def blank_answers(
        self,
        like: Stimulus | list[Stimulus],
        text: str | list[str],
        prefill: list[str] | None = None,
        *,
        tokens: int | Sequence[int] = 5,
        stop: Sequence[str] = _AFTER_A_PHRASE,
    ) -> dict[Any, list[str]]:
        """What the prompts alone give away: the answers to a white picture as large as one scene, or each row's."""
        n_rows = len(listed(text if prefill is None else prefill))
        scenes = like if isinstance(like, list) else [like] * n_rows
        blank = {scene: Scene(max(scene.draw().size)) for scene in dict.fromkeys(scenes)}
        inputs = self.prepare([blank[scene] for scene in scenes], text, prefill)
        return {Treatment.BLANK: self.answers(inputs, tokens=tokens, stop=stop)[Treatment.NONE]}

    def _fingerprinted(self) -> HookedVLM:
        return self.model

    def _with_features(self, picture: Picture) -> Picture:
        """`encode` checks that the tower that made them is still the model's."""
        known = self._encoded.get(picture.key)
        return picture if known is None else replace(picture, features=known.features, encoder=known.encoder)

    @default_device_set_aside
    def _preprocess(self, scenes: Iterable[Stimulus], already_held: set[str]) -> dict[str, Processed]:
        prompter = self.model._prompter
        found: dict[str, Processed] = {}
        total = 0
        for scene in scenes:
            image = load_image(scene.draw())
            original = Original.of(image)
            key = prompter.content_key(original, alone=True)
            if key not in already_held and total < _BYTES_HELD // 2:
                found[key] = processed_image(prompter.layout, image, original, alone=True)
                total += _processed_bytes(found[key])
        return found


def _as_store(features: FeatureStore | str | os.PathLike[str] | None) -> FeatureStore | None:
    return features if features is None or isinstance(features, FeatureStore) else FeatureStore(features)


def _scenes_of(trial: Any) -> Sequence[Stimulus]:
    return trial.scenes if hasattr(trial, "scenes") else [getattr(trial, "scene", trial)]


def _processed_bytes(processed: Processed) -> int:
    picture = processed.picture
    size = 2 * sum(values.nbytes for values in (picture.pixels or {}).values()) + 4 * math.prod(picture.size)
    return min(size, _BYTES_HELD)  # the cache refuses a larger one


def _encoded_bytes(encoded: _Encoded) -> int:
    return min(encoded.features.nbytes, _BYTES_HELD)
