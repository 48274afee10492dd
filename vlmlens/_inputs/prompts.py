"""From conversations to rows, through the model's own chat template and processor."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.images import load_image
from vlmlens._inputs.layout import TEXT, ImageLayout, kind_of_prompt
from vlmlens._inputs.messages import Conversation, Video
from vlmlens._inputs.originals import Original
from vlmlens._inputs.pictures import (
    Processed,
    preprocessing_of,
    processed_clip,
    processed_image,
    tokens_foreseen,
    video_arguments,
    with_the_question,
)
from vlmlens._inputs.rows import Picture, Row
from vlmlens._inputs.template import last_question, question_of, rendered
from vlmlens._inputs.videos import load_video
from vlmlens._inputs.vocabulary import Vocabulary
from vlmlens._work.progress import progress

MAX_TOKENS = 32_768
_MAX_CHARACTERS = 32 * MAX_TOKENS  # refused without tokenising


class _Tokenised(NamedTuple):
    text: str
    ids: Int[Tensor, " pos"]
    groups: Int[Tensor, " pos"] | None
    for_the_tower: dict[str, Any]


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
    template_options: Mapping[str, Any]

    def prepare(self, conversations: Sequence[Conversation], *, known: KnownPictures | None = None) -> Inputs:
        """Each distinct image is read and preprocessed once, however many rows show it, and not at all if `known`."""
        by_source: dict[tuple[int, Any], Processed] = {}
        known = {} if known is None else known
        rows = []
        for conversation in progress("Preparing", conversations):
            n_images = sum(not isinstance(source, Video) for source in conversation.images)
            if (kind := kind_of_prompt(n_images, len(conversation.images) - n_images)) in self.layout.unverified:
                raise ValueError(
                    f"This model could not be verified against transformers on a prompt with {kind}"
                    f"{' alone' if kind == TEXT else ''}, so it takes none such."
                )
            alone = n_images == 1
            images: list[Processed] = []
            for source in conversation.images:
                key = (id(source.source), str(source.sampling)) if isinstance(source, Video) else (id(source), alone)
                if key not in by_source:
                    by_source[key] = self._looked_up(source, alone=alone, known=known)
                images.append(by_source[key])
                self.check_length(sum(len(image.picture.token_boxes) for image in images))
            rows.append(self._row(conversation, images))
        return Inputs.of(rows)

    def check_length(self, tokens: int) -> None:
        if tokens > MAX_TOKENS:
            raise ValueError(
                f"{tokens:,} tokens in one row is over the limit of {MAX_TOKENS:,}. "
                "Use less text, or fewer or smaller images."
            )

    def content_key(self, original: Original, *, alone: bool) -> str:
        return f"{original.digest} {preprocessing_of(self.layout, alone=alone)}"

    def _looked_up(self, source: Any, *, alone: bool, known: KnownPictures) -> Processed:
        if isinstance(source, Video):
            clip = load_video(source.source, **source.sampling)
            self.check_length(tokens_foreseen(self.layout, clip))
            return processed_clip(self.layout, clip)
        image = None if isinstance(source, Original) else load_image(source)
        original = source if image is None else Original.of(image, source)
        key = self.content_key(original, alone=alone)
        processed = known.get(key) or processed_image(self.layout, image or original.load(), original, alone=alone)
        known[key] = processed
        return processed

    def _row(self, conversation: Conversation, images: list[Processed]) -> Row:
        pictures = [image.picture for image in images]
        processor = images[0].processor if len(images) == 1 else self.layout.processor
        self._check_text(conversation)
        tokenise = self._as_chat if self.layout.has_chat_turns else self._as_prefix_and_answer
        text, ids, groups, for_the_tower = tokenise(processor, conversation, images)
        if for_the_tower:
            pictures = [with_the_question(picture, for_the_tower) for picture in pictures]
        if len({picture.footage is None for picture in pictures}) > 1:
            pictures = _as_the_template_put_them(pictures, text, processor)
        self.check_length(len(ids))

        is_image = self._is_placeholder(ids)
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
            positions=self.layout.positions(ids, [picture.pixels or {} for picture in pictures]),
            image_index=torch.full_like(ids, -1).masked_scatter(is_image, torch.repeat_interleave(counts)),
            boxes=boxes,
            pictures=tuple(pictures),
            n_prompt=len(ids),
            text=text,
            prefill=conversation.prefill,
            vocabulary=self.vocabulary,
            prepared_for=self.signature,
            placeless=self.layout.placeless,
            attention_groups=groups,
            question=last_question(conversation),
        )

    def _as_chat(self, processor: Any, conversation: Conversation, shown: list[Processed]) -> _Tokenised:
        text = rendered(self.layout.processor, conversation, self.template_options)
        images = [each.image for each in shown if each.picture.footage is None]
        clips = [each.picture.footage.clip for each in shown if each.picture.footage]
        if len(set(map(len, clips))) > 1 and self.layout.stacks_clips:
            raise ValueError(f"{type(processor).__name__} needs the same number of frames in each clip of a prompt.")
        if clips and text.count(processor.video_token) != len(clips):
            raise ValueError("This checkpoint's chat template has no place for a video.")
        start_token = processor.tokenizer.bos_token
        encoding = processor(
            text=[text],
            add_special_tokens=not (start_token and text.startswith(start_token)),
            **self.layout.image_arguments(images) | (video_arguments(clips) if clips else {}),
        )
        ids = torch.as_tensor(encoding["input_ids"][0])
        return _Tokenised(
            text, ids, self.layout.attention_groups(ids), {key: encoding[key] for key in self.layout.prompt_keys}
        )

    def _is_placeholder(self, ids: Int[Tensor, " pos"]) -> Bool[Tensor, " pos"]:
        return torch.isin(ids, ids.new_tensor(self.layout.placeholder_ids()))

    def _as_prefix_and_answer(self, processor: Any, conversation: Conversation, shown: list[Processed]) -> _Tokenised:
        if self.template_options:
            raise ValueError("This model has no chat template, so it takes no options for one.")
        images = [each.image for each in shown]
        prefix = self.layout.prefix(processor, question_of(conversation), images)["input_ids"][0]
        opening = processor.image_token * len(images)
        opening += self.vocabulary.decode(prefix[~self._is_placeholder(prefix)].tolist())
        prefill = conversation.prefill.rstrip(" ")
        ids = torch.cat([prefix, prefix.new_tensor(self.vocabulary.encode_after(opening, prefill))])
        return _Tokenised(opening + prefill, ids, torch.where(torch.arange(len(ids)) < len(prefix), 0, -1), {})

    def _check_text(self, conversation: Conversation) -> None:
        processor = self.layout.processor
        typed = "".join(part.get("text", "") for message in conversation.messages for part in message["content"])
        if len(typed) > _MAX_CHARACTERS:
            raise ValueError(f"A prompt of {len(typed):,} characters is over the limit of {MAX_TOKENS:,} tokens.")
        for placeholder in (getattr(processor, "image_token", None), getattr(processor, "video_token", None)):
            if placeholder and str(placeholder) in typed:
                raise ValueError(
                    f"The text holds the placeholder {placeholder} with no image behind it. "
                    "Pass images and videos as arguments or as message parts; their placeholders are added for you."
                )


def _as_the_template_put_them(pictures: list[Picture], text: str, processor: Any) -> list[Picture]:
    """Some templates move all of a message's images ahead of its videos."""
    images = (picture for picture in pictures if not picture.footage)
    clips = (picture for picture in pictures if picture.footage)
    placeholders = re.findall(f"{re.escape(processor.image_token)}|{re.escape(processor.video_token)}", text)
    return [next(clips if placeholder == processor.video_token else images) for placeholder in placeholders]
