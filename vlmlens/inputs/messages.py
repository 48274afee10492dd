"""The forms that `prepare` accepts, reduced to one: chat messages and their images, for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # content always as lists: some templates drop plain strings
    images: list[Any]


def conversations(
    prompt: Prompt | Sequence[Prompt], images: Any, prefill: str | Sequence[str | None] | None
) -> list[Conversation]:
    """One conversation a row. In a batch, an image or prefill that is not a list serves every row."""
    given: Any = prompt
    if not isinstance(given, str | list | tuple):
        raise TypeError(f"The prompt is a text, chat messages or a list of them, not {type(given).__name__}.")
    if not isinstance(given, str) and not given:
        raise ValueError("There are no prompts to prepare.")
    if isinstance(given, str) or isinstance(given[0], Mapping):
        given, images = [given], [images]
    rows = len(given)
    images, prefills = _one_a_row(images, rows, "images"), _one_a_row(prefill, rows, "prefill")
    return [_conversation(*row) for row in zip(given, images, prefills, strict=True)]


def _one_a_row(value: Any, rows: int, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * rows
    if len(value) != rows:
        raise ValueError(f"There are {rows} prompts but {len(value)} entries in `{name}`; give one a prompt.")
    return value


def _conversation(prompt: Prompt, images: Any, prefill: str | None) -> Conversation:
    spare = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
    if isinstance(prompt, str):
        parts = [{"type": "image"} for _ in spare]
        prompt = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]
    if not isinstance(prompt, list | tuple) or not all(_is_message(message) for message in prompt):
        raise TypeError("Each prompt is a text, or a list of chat messages with a 'role' and a 'content'.")
    if prefill and prefill.strip():
        if prompt[-1]["role"] == "assistant":
            raise ValueError("The messages already end with an assistant turn, so `prefill` has no place.")
        prompt = [*prompt, {"role": "assistant", "content": prefill}]

    found: list[Any] = []
    messages = [
        {**message, "content": [_part(part, spare, found) for part in _parts(message["content"])]} for message in prompt
    ]
    if spare:
        raise ValueError(f"{len(spare)} of the images have no {{'type': 'image'}} part in the messages.")
    last = messages[-1]["content"][-1]
    if messages[-1]["role"] == "assistant" and last["type"] == "text":
        last["text"] = last["text"].rstrip(" ")  # the space belongs to the answer's first token
    return Conversation(messages, found)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and {"role", "content"} <= set(message)


def _parts(content: Any) -> Messages:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(part: Mapping[str, Any], spare: list[Any], found: list[Any]) -> dict[str, Any]:
    if part.get("type") == "text":
        return dict(part)
    if part.get("type") != "image":
        raise ValueError(f"Messages may hold 'text' and 'image' parts, not {part.get('type')!r}.")
    own = [part[key] for key in ("image", "path", "url") if part.get(key) is not None]
    if not own and not spare:
        raise ValueError("A message has an image placeholder, but no image was given for it.")
    found.append(own[0] if own else spare.pop(0))
    return {"type": "image"}
