"""A model set up for studies, which preprocesses and encodes each distinct picture once."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens.activations.sites import Site
from vlmlens.activations.values import Activations, stacked_with_gaps
from vlmlens.conversion import default_device_set_aside, integer, is_column, listed
from vlmlens.edits.changes import Edit
from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.images import load_image
from vlmlens.inputs.messages import conversations
from vlmlens.inputs.prompts import Processed
from vlmlens.inputs.rows import Encoder, Picture
from vlmlens.model.feature_store import FeatureStore
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.identity import ModelIdentity
from vlmlens.runs.study import NotApplicableError, Options
from vlmlens.sweeps.generation import generate_grid
from vlmlens.tasks.controls import Treatment
from vlmlens.tasks.description import REQUEST, Question, Trial
from vlmlens.tasks.scenes import Item, Scene, Stimulus

Held = TypeVar("Held")

_BYTES_HELD = 2**30  # of preprocessed pictures, and as many again of features
PAPERS_HEADS = 784  # in Qwen2-VL-7B
_AFTER_A_PHRASE = (".", ",", " and")
_A_SENTENCE = 24  # tokens


class _Recent(Generic[Held]):
    """Holds the most recently used values, up to a total size."""

    def __init__(self, size_of: Callable[[Held], int]) -> None:
        self.size_of = size_of
        self.values: OrderedDict[str, Held] = OrderedDict()
        self.total = 0

    def get(self, key: str) -> Held | None:
        if key in self.values:
            self.values.move_to_end(key)
        return self.values.get(key)

    def __setitem__(self, key: str, value: Held) -> None:
        if key in self.values:
            self.total -= self.size_of(self.values.pop(key))
        self.values[key] = value
        self.total += self.size_of(value)
        while self.total > _BYTES_HELD:
            self.total -= self.size_of(self.values.popitem(last=False)[1])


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
        self._processed: _Recent[Processed] = _Recent(_processed_bytes)
        self._encoded: _Recent[_Encoded] = _Recent(_encoded_bytes)
        self._ahead: list[Future[dict[str, Processed]]] = []

    @classmethod
    def of(cls, model: "HookedVLM | Lab", options: Options) -> "Lab":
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
        return self.encoded(self.preprocessed(texts, [drawn[scene] for scene in scenes], prefill))

    @default_device_set_aside
    def preprocessed(self, texts: list[str], images: list[Any], prefill: str | list[str] | None = None) -> Inputs:
        """Like `HookedVLM.prepare` for a batch, reusing the pictures that are held."""
        while len(self._ahead) > 1:  # the newest is for the chunk after this one
            for key, processed in self._ahead.pop(0).result().items():
                self._processed[key] = processed
        return self.model.prompter.prepare(conversations(texts, images, prefill), known=self._processed)

    @default_device_set_aside
    def encoded(self, inputs: Inputs) -> Inputs:
        """Like `HookedVLM.encode`, reusing the features that are held or stored."""
        remembered = [replace(row, pictures=tuple(map(self._with_features, row.pictures))) for row in inputs.rows]
        inputs = self.model.encode(Inputs.of(remembered), store=self._store)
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
            self._ahead.append(worker.submit(self._preprocess, dict.fromkeys(scenes), set(self._processed.values)))
            worker.shutdown(wait=False)

        return start

    def inputs(self, trials: Sequence[Trial]) -> Inputs:
        """Encoded inputs for description trials."""
        return self.prepare([trial.scene for trial in trials], REQUEST, [trial.stem for trial in trials])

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
        for limit in dict.fromkeys(limits):
            rows = [row for row, row_limit in enumerate(limits) if row_limit == limit]
            written = generate_grid(self.model, inputs.chunk(rows), edits, max_new_tokens=limit, stop=stop)
            for label, texts in written.items():
                for row, text in zip(rows, texts, strict=True):
                    found[label][row] = text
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

    def describe(
        self, trials: Sequence[Trial], inputs: Inputs, edits: Mapping[Any, Edit] | None = None
    ) -> dict[Any, list[str]]:
        """`answers` and `blank_answers` for description trials, with room for the longest name in each scene."""
        scenes = [trial.scene for trial in trials]
        tokens = [room_for_a_name(self.model, scene.items) for scene in scenes]
        stems = [trial.stem for trial in trials]
        return self.answers(inputs, edits, tokens=tokens) | self.blank_answers(scenes, REQUEST, stems, tokens=tokens)

    def ask(self, questions: Sequence[Question], edits: Mapping[Any, Edit]) -> dict[Any, list[str]]:
        """The same for questions, with room for an answer that is a sentence."""
        scenes = [question.scene for question in questions]
        texts = [question.text for question in questions]
        answers = self.answers(self.prepare(scenes, texts), edits, tokens=_A_SENTENCE, stop=["."])
        return answers | self.blank_answers(scenes, texts, tokens=_A_SENTENCE, stop=["."])

    def pooled(self, values: Float[Tensor, "row layer 1 *features"], activation: str) -> Activations:
        """Stored means over tokens, from every layer, as `collect` returned them."""
        site = Site(activation)
        layers = tuple(site.layers_with_it(self.model))
        shapes = tuple(site.kind.shape(self.model.cfg, layer=layer) for layer in layers)
        uneven_shapes = shapes if len(set(shapes)) > 1 else None
        return Activations(values, activation, layers, None, ModelIdentity.of(self.model), shapes=uneven_shapes)

    def zero_filled(self, values: Float[Tensor, "row layer token head d_head"], activation: str) -> Tensor:
        """Stored values from every layer, with 0 and not NaN where a layer's heads are fewer or narrower."""
        ones = self.pooled(torch.ones_like(values[:1, :, :1]), activation)
        return values.masked_fill(stacked_with_gaps([ones.in_layer(layer) for layer in ones.layers]).isnan(), 0)

    @property
    def heads_by_layer(self) -> list[int]:
        return [sizes.n_heads for sizes in self.model.cfg.layers]

    def require_places(self) -> None:
        if reason := self.model.adapter.placeless:
            raise NotApplicableError(f"This study needs an object's own tokens, but {reason}.")

    def heads(self, count: int, *, of: int = PAPERS_HEADS) -> int:
        """The same share of this model's heads as `count` is of the paper's model, by default Qwen2-VL-7B."""
        return same_share(count, sum(self.heads_by_layer), of)

    def _with_features(self, picture: Picture) -> Picture:
        """`encode` checks that the tower that made them is still the model's."""
        known = self._encoded.get(picture.key)
        return picture if known is None else replace(picture, features=known.features, encoder=known.encoder)

    @default_device_set_aside
    def _preprocess(self, scenes: Iterable[Stimulus], already_held: set[str]) -> dict[str, Processed]:
        prompter = self.model.prompter
        found: dict[str, Processed] = {}
        total = 0
        for scene in scenes:
            image = load_image(scene.draw())
            key = prompter.content_key(image, alone=True)
            if key not in already_held and total < _BYTES_HELD // 2:
                found[key] = prompter.processed(image, alone=True)
                total += _processed_bytes(found[key])
        return found


def room_for_a_name(model: HookedVLM, items: Iterable[Item]) -> int:
    """Enough tokens to write any of the objects' names, and the token that shows it to be whole."""
    lengths = [len(model.prompter.vocabulary.encode_after("a", f" {item.name}")) for item in items]
    return max([4, *lengths]) + 1


def same_share(count: int, n_heads: int, of: int = PAPERS_HEADS) -> int:
    return max(1, round(integer(count, "A number of heads") / of * n_heads))


def _as_store(features: FeatureStore | str | os.PathLike[str] | None) -> FeatureStore | None:
    return features if features is None or isinstance(features, FeatureStore) else FeatureStore(features)


def _scenes_of(trial: Any) -> Sequence[Stimulus]:
    return trial.scenes if hasattr(trial, "scenes") else [getattr(trial, "scene", trial)]


def _processed_bytes(processed: Processed) -> int:
    picture = processed.picture
    return 2 * sum(values.nbytes for values in picture.pixels.values()) + 4 * picture.image.width * picture.image.height


def _encoded_bytes(encoded: _Encoded) -> int:
    return encoded.features.nbytes
