"""The adapter of any model that has none of its own. All that it knows, it finds out by running the model."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from cachetools import LRUCache
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import pad

from vlmlens_adapters import footprints, towers
from vlmlens_adapters.base import BaseAdapter, Pixels, runs_of
from vlmlens_adapters.geometry import Boxes, ClipLayout, Size, nowhere
from vlmlens_adapters.parts import Ends, Layer, UnsupportedModelError, with_attention
from vlmlens_adapters.text import logit_treatment, plain_template

_TRIED = (96, 72), (60, 90)  # sizes of pictures
_SIZES_REMEMBERED = 1024


class Derived(BaseAdapter):
    decoder_types: tuple[str, ...] = ()
    one_tile_settings: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("do_image_splitting", "crop_to_patches", "slice_mode", "split_image"), False
    )
    encodes_in_groups = False
    stacks_clips = False

    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__(hf, processor)
        self._boxes: LRUCache[Any, ClipLayout] = LRUCache(_SIZES_REMEMBERED)
        if not processor.chat_template:
            self._use_a_plain_template()
        pixels = self.pixels(self.processor, footprints.flat(_TRIED[0], 0.3), alone=True)
        self.prompt_keys = tuple(name for name in pixels if name.startswith("qformer_"))
        with torch.no_grad():
            handed = towers.handed_to_the_decoder(hf, pixels)
        self._placeholders = self._replaced_ids(pixels, handed)
        self.n_deepstack = len(handed.get("deepstack_visual_embeds") or ())
        self._seeing_ahead = _ids_that_see_ahead(pixels["input_ids"][0], handed.get("attention_mask"))
        self._logit_treatment = logit_treatment(hf, towers.on_the_model(hf, pixels))
        self._bypassed = towers.blocks_that_run(hf, pixels)
        self._blocks, self._d_vision = self._hookable_blocks(pixels)
        if self.token_boxes(pixels, _TRIED[0]).isnan().all():
            self.placeless = (
                f"in this {hf.config.model_type} model several image tokens are made from the same pixels, so no box "
                "could be measured for a token"
            )
        self._joins_pictures = self._can_join_pictures()
        self.takes_video = hasattr(processor, "video_processor") and hasattr(processor, "video_token")

    def with_processor(self, processor: Any) -> Self:
        other = copy.copy(self)
        other.processor = processor
        return other

    def image_arguments(self, images: Sequence[Image]) -> dict[str, Any]:
        wants_kinds = "mm_token_type_ids" in inspect.signature(self.hf.forward).parameters
        kinds = {"return_mm_token_type_ids": True} if wants_kinds else {}
        return {"images": list(images) or None, "return_tensors": "pt", **kinds}

    def placeholder_ids(self) -> tuple[int, ...]:
        return tuple({*self._placeholders, *super().placeholder_ids()})

    def decoder_layer(self, index: int) -> Layer:
        layer = super().decoder_layer(index)
        return with_attention(layer, sees_ahead=True) if self._seeing_ahead else layer

    def decoder_ends(self) -> Ends:
        return replace(super().decoder_ends(), **self._logit_treatment)

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"] | None:
        if not self._seeing_ahead:
            return None
        groups = runs_of(torch.isin(ids, ids.new_tensor(self._seeing_ahead)))
        if len(groups[groups >= 0].unique()) > 1:
            raise ValueError("This model's pictures may see one another across text, so a prompt takes one picture.")
        return groups

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(block.module, block.projection) for block in self._blocks]

    def tower_shape(self) -> tuple[int, int]:
        holders = [
            holder for each in self._blocks[:1] for holder in (each.attention, getattr(each.attention, "config", None))
        ]
        counts = (getattr(holder, name, 0) for holder in holders for name in ("num_heads", "num_attention_heads"))
        return next(filter(None, counts), 0), self._d_vision

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        """All that the model takes for a short prompt with this picture."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.clip_pixels(processor(text=[text], **self.image_arguments([image])))

    def clip_pixels(self, output: Pixels) -> Pixels:
        return {name: x for name, x in output.items() if isinstance(x, Tensor)}

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        if len(images) > 1 and not (self._joins_pictures and len({tuple(pixels) for pixels in images}) == 1):
            raise ValueError(
                f"Hooks on the tower of this {self.hf.config.model_type} model take one picture at a time."
            )
        return _joined(images)

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        handed = towers.handed_to_the_decoder(self.hf, pixels)
        features = self._of_the_picture(handed["inputs_embeds"], pixels)
        return torch.stack([features, *(x.to(features) for x in handed.get("deepstack_visual_embeds") or ())])

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        owner = next((each for each in (self.hf.base_model, self.hf) if hasattr(each, "get_rope_index")), None)
        if owner is None:
            return super().positions(ids, images)
        kinds = sum(
            kind * (ids == getattr(self.hf.config, f"{name}_token_id", -1))
            for kind, name in ((1, "image"), (2, "video"))
        )
        given = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None], "mm_token_type_ids": kinds[None]}  # type: ignore[index]
        for name in inspect.signature(owner.get_rope_index).parameters.keys() - given.keys():
            if parts := [pixels[name] for pixels in images if name in pixels]:
                given[name] = torch.cat(parts)
        taken = inspect.signature(owner.get_rope_index).parameters
        return owner.get_rope_index(**{name: x for name, x in given.items() if name in taken})[0][:, 0]

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._layout_of_a_picture(size).token_boxes

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._layout_of_a_picture(size).patch_boxes

    def clip_layout(
        self, pixels: Pixels, size: Size, n_frames: int, process: Callable[[list[Image]], Pixels]
    ) -> ClipLayout:
        key = size, n_frames, self.processor.video_processor.to_json_string()
        if key not in self._boxes:
            self._boxes[key] = self._measured(size, n_frames, process)
        return self._boxes[key]

    def _layout_of_a_picture(self, size: Size) -> ClipLayout:
        key = size, self.processor.image_processor.to_json_string()
        if key not in self._boxes:
            self._boxes[key] = self._measured(size, 1, lambda frames: self.pixels(self.processor, *frames, alone=True))
        return self._boxes[key]

    def _measured(self, size: Size, n_frames: int, process: Callable[[list[Image]], Pixels]) -> ClipLayout:
        def values(frames: list[Image]) -> Tensor:
            return torch.cat([x.flatten().float() for name, x in process(frames).items() if towers.is_picture(name)])

        brightness = footprints.brightness_meter(*(values([footprints.flat(size, x)] * n_frames) for x in (0, 1)))
        places = footprints.coordinates(size, lambda image: brightness(values([image] * n_frames)))
        numbered = [footprints.flat(size, (0.5 + frame) / n_frames) for frame in range(n_frames)]
        frames = (brightness(values(numbered)) * n_frames).floor()
        found = []
        with _with_gradients():
            pixels = process(numbered)
            run = towers.hollow_run(self.hf, self._bypassed, pixels)
            for tokens in (self._of_the_picture(run.embeddings, pixels), self._patches(run)):
                readers = footprints.readers(tokens, run.values) if tokens.requires_grad else None
                readers = readers or footprints.Readers(torch.full_like(frames, -1).long(), len(tokens))
                first, last = (footprints.by_token(readers, frames, end) for end in ("amin", "amax"))
                found.append((footprints.boxes_of(readers, places, size) if len(tokens) else nowhere(0), first, last))
        (token_boxes, first, last), (patch_boxes, patch_frames, _) = found
        together = int((last - first).nan_to_num().max()) + 1
        steps = [(each / together).floor().nan_to_num(-1).long() for each in (first, patch_frames)]
        return ClipLayout(token_boxes, patch_boxes, steps[0], steps[1], together)

    def _patches(self, run: towers.Hollow) -> Float[Tensor, "patch d_vision"]:
        stream = run.streams.get(self._blocks[0].module) if self._blocks else None
        return torch.empty(0, 0) if stream is None else stream

    def _of_the_picture(self, embeddings: Tensor, pixels: Pixels) -> Float[Tensor, "token d_model"]:
        ids = pixels["input_ids"].to(embeddings.device)
        return embeddings[torch.isin(ids, ids.new_tensor(self.placeholder_ids()))]

    def _replaced_ids(self, pixels: Pixels, handed: dict[str, Any]) -> list[int]:
        """The tokens that reach the decoder as something else than their own embedding."""
        table, embeddings = self.hf.get_decoder().embed_tokens, handed["inputs_embeds"][0]
        ids = pixels["input_ids"][0].to(embeddings.device)
        if len(ids) != len(embeddings):
            raise UnsupportedModelError("its prompts have no placeholder tokens for a picture")
        own = table(ids.clamp(max=len(table.weight) - 1))
        return ids[(own.to(embeddings) != embeddings).any(-1)].unique().tolist()

    def _hookable_blocks(self, pixels: Pixels) -> tuple[list[towers.Block], int]:
        """Those that the decoder hears from, up to any that merges patches; and their width."""
        with _with_gradients():
            run = towers.hollow_run(self.hf, self._bypassed, pixels)
            if not (run.streams and run.embeddings.requires_grad and all(block.is_flat for block in self._bypassed)):
                return [], 0
            streams = [run.streams[block.module] for block in self._bypassed]
            gradients = torch.autograd.grad(run.embeddings.sum(), streams, allow_unused=True)
        shape = streams[0].shape
        is_kept = [gradient is not None and gradient.shape == shape for gradient in gradients]
        return self._bypassed[: [*is_kept, False].index(False)], shape[-1]

    def _can_join_pictures(self) -> bool:
        """Whether pictures that are padded and stacked give the same tokens and patches as each does alone."""
        each = [
            self.pixels(self.processor, footprints.flat(size, 0.2 + n / 2), alone=True) for n, size in enumerate(_TRIED)
        ]
        with suppress(RuntimeError, ValueError, IndexError), torch.no_grad():
            given = [*each, _joined(each)]
            runs = [towers.hollow_run(self.hf, self._bypassed, pixels) for pixels in given]
            tokens = [self._of_the_picture(run.embeddings, pixels) for run, pixels in zip(runs, given, strict=True)]
            patches = list(map(self._patches, runs))
            return all(
                (torch.cat(apart) - together).norm() <= 0.02 * together.norm() for *apart, together in (tokens, patches)
            )
        return False

    def _use_a_plain_template(self) -> None:
        """Some processors want a placeholder in the text, and others add their own."""
        self.processor = processor = copy.copy(self.processor)
        image, video = (str(getattr(processor, name, None) or "") for name in ("image_token", "video_token"))
        processor.chat_template = plain_template("" if hasattr(processor, "num_query_tokens") else image, video)
        warnings.warn(
            f"{self.hf.config.name_or_path or 'This model'} has no chat template, so a prompt is its pictures and then "
            "your text as you typed it. Pass a template as processor_kwargs={'chat_template': ...}.",
            stacklevel=2,
        )


@contextmanager
def _with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _ids_that_see_ahead(ids: Int[Tensor, " pos"], mask: Any) -> list[int]:
    """Those of the tokens that the wrapper's own mask lets see later ones, or be seen by earlier ones."""
    if isinstance(mask, dict):
        mask = next(iter(mask.values()))
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return []
    ahead = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().triu(1)
    return ids[ahead.any(0) | ahead.any(1)].unique().tolist()


def _joined(images: Sequence[Pixels]) -> Pixels:
    joined = {}
    for name in images[0]:
        parts = [pixels[name] for pixels in images]
        shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in parts), strict=True)]
        padding = [
            [end for axis in range(len(shape), 0, -1) for end in (0, shape[axis - 1] - x.shape[axis])] for x in parts
        ]
        joined[name] = torch.cat(list(map(pad, parts, padding)))
    return joined
