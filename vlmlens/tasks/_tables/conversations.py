"""LLaVA's `conversations` and OpenAI's `messages`, as rows of one question each."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vlmlens._conversion import listed, quoted

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_MEDIA = ("image", "video")


def questions_in(cell: Any) -> Iterator[dict[str, Any]]:
    """Each of the user's turns is asked by itself, about all the pictures so far. A system message comes before it."""
    turns = listed(json.loads(cell) if isinstance(cell, str) else cell)
    if not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError(f"a conversation is a list of turns, and not {quoted(cell)}")
    media: dict[str, list[Any]] = {kind: [] for kind in _MEDIA}
    system: list[str] = []
    rows: list[dict[str, Any]] = []
    for turn in turns:
        role = turn.get("role") or turn.get("from")
        text = _text_of(turn.get("content") or turn.get("value") or "", media)
        match _ROLES.get(role, role):
            case "system":
                system.append(text)
            case "user":
                shown = {kind: list(files) for kind, files in media.items() if files}
                rows.append({"question": "\n".join([*system, text]), **shown})
            case "assistant" if rows:
                rows[-1] |= {"answer": text} if text else {}
            case _:
                raise ValueError(f"its conversation has a turn of {quoted(role)} that answers no question")
    if not rows:
        raise ValueError("its conversation has no question")
    yield from rows


def _text_of(content: Any, media: dict[str, list[Any]]) -> str:
    texts = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else listed(content):
        kind = str(part.get("type")).removeprefix("input_").removesuffix("_url")
        if kind == "text":
            texts.append(re.sub(r"\n?<(?:image|video)>\n?", " ", part["text"]).strip())
        elif kind not in _MEDIA:
            raise ValueError(f"its conversation has a part of the type {quoted(part.get('type'))}, which is not read")
        elif file := next(filter(None, map(part.get, (f"{kind}_url", kind, "url", "path"))), None):
            media[kind].append(file.get("url") or file if isinstance(file, Mapping) else file)
    return "\n".join(texts)
