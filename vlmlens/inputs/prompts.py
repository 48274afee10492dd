"""From conversations to rows, through the model's own chat template and processor."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor

from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.images import ImageLike, load_image
from vlmlens.inputs.messages import Conversation
from vlmlens.inputs.rows import Picture, Row

MAX_TOKENS = 32_768
_MAX_CHARACTERS = 32 * MAX_TOKENS  # refused without tokenising

Pixels = dict[str, Tensor]


class ImageLayout(Protocol):
    """The part of an adapter that turns pixels into tokens."""

    processor: Any
    placeless: str | None
    """Why image tokens belong to no place, in a family where they do not."""

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        """One image's tensors for the tower. `alone` is false if its prompt has other images."""

    def token_boxes(self, pixels: Pixels, size: tuple[int, int]) -> Float[Tensor, "token 4"]:
        """Each token's x0, y0, x1, y1 in the original image of this width and height; NaN if it has none."""

    def patch_boxes(self, pixels: Pixels, size: tuple[int, int]) -> Float[Tensor, "patch 4"]:
        """The same for the tower's sequence, in the tower's order."""

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        """The rotary positions of one unpadded prompt."""


@dataclass(frozen=True)
class Prompter:
    layout: ImageLayout
    image_token_id: int
    window: int | None  # a sliding attention window, which prompts must fit inside

    def prepare(self, conversations: Sequence[Conversation]) -> Inputs:
        """Each distinct image is read and preprocessed once, however many rows show it."""
        by_identity: dict[tuple[int, bool], Picture] = {}
        by_content: dict[str, Picture] = {}
        rows = []
        for messages, images in conversations:
            alone = len(images) == 1
            pictures: list[Picture] = []
            for image in images:
                if (id(image), alone) not in by_identity:
                    by_identity[id(image), alone] = self._picture(image, alone=alone, known=by_content)
                pictures.append(by_identity[id(image), alone])
                self.check_length(sum(len(picture.token_boxes) for picture in pictures))
            rows.append(self._row(messages, pictures))
        return Inputs.of(rows)

    def _picture(self, source: ImageLike, *, alone: bool, known: dict[str, Picture]) -> Picture:
        image = load_image(source)
        settings = f"{image.size} {alone} {getattr(self.layout.processor.image_processor, _SPLITTING, None)}"
        key = hashlib.sha256(settings.encode() + image.tobytes()).hexdigest()
        if key not in known:
            processor = copy.copy(self.layout.processor)
            processor.image_processor = _Remembering(processor.image_processor)
            pixels = self.layout.pixels(processor, image, alone=alone)
            tokens = _inside(self.layout.token_boxes(pixels, image.size), image)
            patches = _inside(self.layout.patch_boxes(pixels, image.size), image)
            known[key] = Picture(image, key, pixels, tokens, patches, processor)
        return known[key]

    def check_length(self, tokens: int) -> None:
        if tokens > MAX_TOKENS:
            raise ValueError(
                f"{tokens:,} tokens in one row is over the limit of {MAX_TOKENS:,}. "
                "Use less text, or fewer or smaller images."
            )
        if self.window and tokens > self.window:
            raise ValueError(
                f"{tokens:,} tokens in one row is more than this model's sliding_window of {self.window:,}, "
                "and sliding-window attention is not implemented."
            )

    def _row(self, messages: list[dict[str, Any]], pictures: list[Picture]) -> Row:
        processor = pictures[0].processor if len(pictures) == 1 else self.layout.processor
        text = self._render(messages)
        start = processor.tokenizer.bos_token
        ids = processor(
            text=[text],
            images=[[picture.image for picture in pictures]] if pictures else None,
            add_special_tokens=not (start and text.startswith(start)),
        )["input_ids"][0]
        ids = torch.as_tensor(ids)
        self.check_length(len(ids))

        is_image = ids == self.image_token_id
        counts = torch.tensor([len(picture.token_boxes) for picture in pictures], dtype=torch.long)
        if is_image.sum() != counts.sum():
            raise ValueError(
                f"The processor made {int(is_image.sum())} image tokens where the model embeds "
                f"{int(counts.sum())}: its settings or chat template do not fit this checkpoint."
            )
        boxes = torch.full((len(ids), 4), torch.nan)
        boxes[is_image] = torch.cat([boxes[:0], *(picture.token_boxes for picture in pictures)])
        return Row(
            ids=ids,
            positions=self.layout.positions(ids, [picture.pixels for picture in pictures]),
            image_index=torch.full_like(ids, -1).masked_scatter(is_image, torch.repeat_interleave(counts)),
            boxes=boxes,
            pictures=tuple(pictures),
            n_prompt=len(ids),
            text=text,
            tokenizer=processor.tokenizer,
            placeless=self.layout.placeless,
        )

    def _render(self, messages: list[dict[str, Any]]) -> str:
        processor = self.layout.processor
        typed = "".join(part.get("text", "") for message in messages for part in message["content"])
        if len(typed) > _MAX_CHARACTERS:
            raise ValueError(f"A prompt of {len(typed):,} characters is over the limit of {MAX_TOKENS:,} tokens.")
        for placeholder in (processor.image_token, getattr(processor, "video_token", None)):
            if placeholder and str(placeholder) in typed:
                raise ValueError(
                    f"The text holds the placeholder {placeholder} with no image behind it. "
                    "Pass images as an argument or as message parts; their placeholders are added for you."
                )
        goes_on = messages[-1]["role"] == "assistant"
        return processor.apply_chat_template(
            messages, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )


_SPLITTING = "do_image_splitting"


def without_splitting(processor: Any) -> Any:
    """A processor that shows each image as one tile, if it has that switch."""
    if not getattr(processor.image_processor, _SPLITTING, False):
        return processor
    unsplit = copy.copy(processor)
    unsplit.image_processor = copy.copy(processor.image_processor)
    setattr(unsplit.image_processor, _SPLITTING, False)
    # transformers also files loading options with the tokenizer, and lets those win.
    unsplit.tokenizer = copy.copy(processor.tokenizer)
    unsplit.tokenizer.init_kwargs = processor.tokenizer.init_kwargs | {_SPLITTING: False}
    return unsplit


class _Remembering:
    """An image processor for one image: it works once, then repeats itself for each further prompt."""

    def __init__(self, image_processor: Any) -> None:
        self._inner = image_processor
        self._output = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            self._output = self._inner(*args, **kwargs)
        return copy.copy(self._output)  # processors pop entries from it

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


def _inside(boxes: Float[Tensor, "token 4"], image: Image) -> Float[Tensor, "token 4"]:
    """Boxes cut to the image. One that shows only padding has no place."""
    cut = torch.minimum(boxes.float().clamp(min=0), torch.tensor(image.size * 2))
    return cut.masked_fill(~(cut[:, 2:] - cut[:, :2] > 1e-3).all(1, keepdim=True), torch.nan)
