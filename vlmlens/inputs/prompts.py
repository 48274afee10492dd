"""From conversations to rows, through the model's own chat template and processor."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int
from PIL.Image import Image
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens.inputs.batch import Inputs
from vlmlens.inputs.images import ImageLike, load_image
from vlmlens.inputs.messages import Conversation
from vlmlens.inputs.rows import Picture, Row
from vlmlens.inputs.template import rendered
from vlmlens.inputs.vocabulary import Vocabulary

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


class Processed(NamedTuple):
    picture: Picture
    processor: Any  # repeats this image's preprocessing for a prompt, without redoing it


class KnownPictures(Protocol):
    """Preprocessed pictures by their `content_key`, as in a dict."""

    def get(self, key: str, /) -> Processed | None: ...

    def __setitem__(self, key: str, processed: Processed, /) -> None: ...


@dataclass(frozen=True)
class Prompter:
    """Turns conversations into rows for one model."""

    layout: ImageLayout
    vocabulary: Vocabulary
    signature: str  # see `Row.prepared_for`
    image_token_id: int
    window: int | None  # a sliding attention window, which prompts must fit inside

    def prepare(self, conversations: Sequence[Conversation], *, known: KnownPictures | None = None) -> Inputs:
        """Each distinct image is read and preprocessed once, however many rows show it, and not at all if `known`."""
        by_source: dict[tuple[int, bool], Processed] = {}
        known = {} if known is None else known
        rows = []
        for conversation in tqdm(conversations, "Preparing", delay=5, leave=False):
            alone = len(conversation.images) == 1
            images: list[Processed] = []
            for source in conversation.images:
                if (id(source), alone) not in by_source:
                    by_source[id(source), alone] = self._looked_up(source, alone=alone, known=known)
                images.append(by_source[id(source), alone])
                self.check_length(sum(len(image.picture.token_boxes) for image in images))
            rows.append(self._row(conversation, images))
        return Inputs.of(rows)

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

    def content_key(self, image: Image, *, alone: bool) -> str:
        settings = f"{image.size} {alone} {self.layout.processor.image_processor.to_json_string()}"
        return hashlib.sha256(settings.encode() + image.tobytes()).hexdigest()

    def processed(self, image: Image, *, alone: bool) -> Processed:
        processor = copy.copy(self.layout.processor)
        processor.image_processor = _Remembering(processor.image_processor)
        pixels = self.layout.pixels(processor, image, alone=alone)
        token_boxes = _cut_to_image(self.layout.token_boxes(pixels, image.size), image)
        patch_boxes = _cut_to_image(self.layout.patch_boxes(pixels, image.size), image)
        return Processed(Picture(image, _digest(pixels), pixels, token_boxes, patch_boxes), processor)

    def _looked_up(self, source: ImageLike, *, alone: bool, known: KnownPictures) -> Processed:
        image = load_image(source)
        key = self.content_key(image, alone=alone)
        processed = known.get(key) or self.processed(image, alone=alone)
        known[key] = processed
        return processed

    def _row(self, conversation: Conversation, images: list[Processed]) -> Row:
        pictures = [image.picture for image in images]
        processor = images[0].processor if len(images) == 1 else self.layout.processor
        self._check_text(conversation)
        text = rendered(self.layout.processor, conversation)
        start_token = processor.tokenizer.bos_token
        encoding = processor(
            text=[text],
            images=[[picture.image for picture in pictures]] if pictures else None,
            add_special_tokens=not (start_token and text.startswith(start_token)),
        )
        ids = torch.as_tensor(encoding["input_ids"][0])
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
            prefill=conversation.prefill,
            vocabulary=self.vocabulary,
            prepared_for=self.signature,
            placeless=self.layout.placeless,
        )

    def _check_text(self, conversation: Conversation) -> None:
        processor = self.layout.processor
        typed = "".join(part.get("text", "") for message in conversation.messages for part in message["content"])
        if len(typed) > _MAX_CHARACTERS:
            raise ValueError(f"A prompt of {len(typed):,} characters is over the limit of {MAX_TOKENS:,} tokens.")
        for placeholder in (processor.image_token, getattr(processor, "video_token", None)):
            if placeholder and str(placeholder) in typed:
                raise ValueError(
                    f"The text holds the placeholder {placeholder} with no image behind it. "
                    "Pass images as an argument or as message parts; their placeholders are added for you."
                )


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


def _digest(pixels: Pixels) -> str:
    digest = hashlib.sha256()
    for name, values in pixels.items():
        digest.update(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _cut_to_image(boxes: Float[Tensor, "token 4"], image: Image) -> Float[Tensor, "token 4"]:
    """Boxes cut to the image. One that shows only padding has no place."""
    cut = torch.minimum(boxes.float().clamp(min=0), torch.tensor(image.size * 2))
    has_area = (cut[:, 2:] - cut[:, :2] > 1e-3).all(1, keepdim=True)
    return cut.masked_fill(~has_area, torch.nan)
