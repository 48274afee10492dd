"""The forms that `prepare` accepts, reduced to one: chat messages and their images, for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vlmlens._conversion import is_blank_cell, is_column, plain, quoted
from vlmlens._inputs.videos import holds_frames

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages

_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "path", "url", "image_url", "base64", "source")
_VIDEO_PARTS = ("video", "video_url", "input_video")
_VIDEO_KEYS = ("video", "path", "url", "video_url")
_SAMPLING = {"fps": "fps", "times": "times", "start": "start", "end": "end", "video_start": "start", "video_end": "end"}
_SAMPLING |= dict.fromkeys(["n_frames", "num_frames", "nframes"], "n_frames")  # as other libraries spell it


class Video(NamedTuple):
    source: Any
    sampling: dict[str, Any]  # options of `load_video`


class _Unplaced(NamedTuple):
    """What was given as arguments, for the parts that have no source of their own."""

    images: list[Any]
    videos: list[Any]


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # content always as lists: some templates drop plain strings
    images: list[Any]  # with each `Video` in its place among them
    prefill: str  # the text of a closing assistant turn as it was typed, or ""


def conversations(prompt: Any, images: Any, prefill: Any, videos: Any = None) -> list[Conversation]:
    """One conversation a row. In a batch, an image, video or prefill that is not a list serves every row."""
    prompts = list(prompt) if is_column(prompt) else prompt
    if not isinstance(prompts, str | list):
        raise TypeError(f"The prompt is a text, chat messages or a list of them, not {type(prompt).__name__}.")
    if prompts == []:
        raise ValueError("There are no prompts to prepare.")
    if isinstance(prompts, str) or isinstance(prompts[0], Mapping):
        prompts = [prompts]
        images = [images]
        videos = [videos]
    image_lists = _one_a_row(list(images) if _holds_several(images) else images, len(prompts), "images")
    prefills = _one_a_row(plain(prefill), len(prompts), "prefill")
    video_lists = _one_a_row(list(videos), len(prompts), "videos") if _holds_videos(videos) else [videos] * len(prompts)
    return [_conversation(*row) for row in zip(prompts, image_lists, prefills, video_lists, strict=True)]


def _holds_videos(videos: Any) -> bool:
    return is_column(videos) and not holds_frames(videos)


def _holds_several(images: Any) -> bool:
    """An array of numbers is one image, unless it has an axis of images in front."""
    if isinstance(images, torch.Tensor) or (isinstance(images, np.ndarray) and images.dtype.kind in "buif"):
        return images.ndim > 3
    return is_column(images)


def _one_a_row(value: Any, rows: int, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * rows
    if len(value) != rows:
        raise ValueError(f"There are {rows} prompts but {len(value)} entries in `{name}`; give one a prompt.")
    return value


def _conversation(prompt: Any, images: Any, prefill: Any, videos: Any) -> Conversation:
    unplaced = _Unplaced(
        images=list(images) if _holds_several(images) else [] if _is_missing(images) else [images],
        videos=list(videos) if _holds_videos(videos) else [] if _is_missing(videos) else [videos],
    )
    if isinstance(prompt, str):
        parts = [{"type": "image"} for _ in unplaced.images] + [{"type": "video"} for _ in unplaced.videos]
        prompt = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]
    messages = list(prompt) if is_column(prompt) else []
    if not messages or not all(_is_message(message) for message in messages):
        raise TypeError(
            f"Each prompt is a text, or a list of chat messages with a 'role' and a 'content'; not {quoted(prompt)}."
        )
    if not _is_missing(prefill) and not isinstance(prefill, str):
        raise TypeError(f"A prefill is a text, not {quoted(prefill)}.")
    if not _is_missing(prefill) and prefill.strip(" "):
        if messages[-1]["role"] == "assistant":
            raise ValueError("The messages already end with an assistant turn, so `prefill` has no place.")
        messages.append({"role": "assistant", "content": prefill})

    placed: list[Any] = []
    messages = [
        {**message, "content": [_part(part, unplaced, placed) for part in _parts(message["content"])]}
        for message in messages
    ]
    for kind, left in zip(("image", "video"), unplaced, strict=True):
        if left:
            raise ValueError(f"{len(left)} of the {kind}s have no {{'type': '{kind}'}} part in the messages.")
    typed = ""
    last = messages[-1]["content"][-1]
    if messages[-1]["role"] == "assistant" and last["type"] == "text":
        typed = last["text"]
        last["text"] = typed.rstrip(" ")  # the space belongs to the answer's first token
    return Conversation(messages, placed, typed)


def _is_missing(value: Any) -> bool:
    return value is None or is_blank_cell(value)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and {"role", "content"} <= set(message)


def _parts(content: Any) -> Messages:
    parts = [content] if isinstance(content, str) else list(content) if is_column(content) else []
    if not parts or not all(isinstance(part, str | Mapping) for part in parts):
        raise TypeError(f"A message's content is a text or a list of parts, not {quoted(content)}.")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _part(part: Mapping[str, Any], unplaced: _Unplaced, placed: list[Any]) -> dict[str, Any]:
    """A part as the chat template takes it. An image goes to `placed`, from the part itself or from `unplaced`."""
    fields = {key: value for key, value in part.items() if not _is_missing(value)}  # tables give each part all keys
    kind = fields.pop("type", None)
    if kind in ("text", "input_text"):
        if not isinstance(fields.get("text"), str):
            raise TypeError(f"A text part needs a 'text', not {quoted(fields.get('text'))}.")
        return {"type": "text", "text": str(fields["text"])}
    if kind in _VIDEO_PARTS:
        placed.append(_video(fields, unplaced.videos))
        return {"type": "video"}
    if kind not in _IMAGE_PARTS:
        raise ValueError(f"Messages may hold 'text', 'image' and 'video' parts, not {quoted(kind)}.")

    sources = [fields.pop(key) for key in _IMAGE_KEYS if key in fields]
    if fields.pop("index", len(placed)) != len(placed):
        raise ValueError("The image parts' 'index' is out of order; list the images in the order of their parts.")
    if isinstance(part.get("image_url"), Mapping):
        fields |= {key: value for key, value in part["image_url"].items() if key != "url" and value is not None}
    if options := [key for key, value in fields.items() if value not in ("", "auto") and key != "mime_type"]:
        raise ValueError(
            f"An image part has the option {options[0]!r}, which vlmlens cannot apply to one image. Resize the "
            "image, or set it for all with from_pretrained(..., processor_kwargs={...})."
        )
    if not sources and not unplaced.images:
        raise ValueError("A message has an image placeholder, but no image was given for it.")
    placed.append(sources[0] if sources else unplaced.images.pop(0))
    return {"type": "image"}


def _video(fields: dict[str, Any], unplaced: list[Any]) -> Video:
    sources = [fields.pop(key) for key in _VIDEO_KEYS if key in fields]
    if unknown := [key for key in fields if key not in _SAMPLING]:
        raise ValueError(f"A video part has the option {unknown[0]!r}. It may have {', '.join(_SAMPLING)}.")
    if not sources and not unplaced:
        raise ValueError("A message has a video placeholder, but no video was given for it.")
    source = sources[0] if sources else unplaced.pop(0)
    sampling = {_SAMPLING[key]: value for key, value in fields.items()}
    return Video(source.get("url") if isinstance(source, Mapping) else source, sampling)
