"""From chat messages to one text, through the model's own chat template."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from vlmlens._inputs.messages import Conversation
from vlmlens._inputs.thoughts import CLOSING, OPENING, left_open

THINKING = "enable_thinking"
_TODAY = date(2025, 1, 1)  # for templates that tell the model the date, so that results do not drift
_A_LIST_AS_TEXT = "[{'type': 'text'"


def rendered(processor: Any, conversation: Conversation, options: Mapping[str, Any] | None = None) -> str:
    """The prompt's text. It ends where the model goes on: after the prefill, or at the start of its answer.

    A template formats a *finished* assistant turn, and may add a space before its text. That is right for a prefill
    such as "The color is". It is wrong for text that the model itself wrote, which shows by its leading whitespace, and
    where the template opens the turn with a thought. Such text goes directly after the opening of the turn.
    """
    options = options or {}
    *earlier, last = conversation.messages
    if last["role"] != "assistant":
        return _opening(processor, conversation.messages, options)
    prefill = conversation.prefill.rstrip(" ")
    if earlier and len(last["content"]) == 1:
        has_a_thought = re.search(f"{OPENING}|{CLOSING}", prefill)
        opening = _opening(processor, earlier, {**options, THINKING: True} if has_a_thought else options)
        if opened := re.search(rf"({OPENING})\s*$", opening):
            if prefill.strip() == opened[1]:
                return opening
            return (
                opening[: opened.start()] + prefill.lstrip()
                if prefill.lstrip().startswith(opened[1])
                else opening + prefill
            )
        if prefill[:1].isspace() or re.search(rf"({CLOSING})\s*$", opening):
            return opening + prefill
    return _applied(processor, conversation.messages, options, continue_final_message=True)


def end_of_turn(processor: Any) -> str:
    """What the template writes after the model's answer."""
    turns = [
        {"role": role, "content": [{"type": "text", "text": "\N{SECTION SIGN}"}]} for role in ("user", "assistant")
    ]
    return _applied(processor, turns, {}).rpartition("\N{SECTION SIGN}")[2].strip()


def _opening(processor: Any, messages: list[Any], options: Mapping[str, Any]) -> str:
    """Unless thinking is asked for, a thought that the template opens is closed at once."""
    text = _applied(processor, messages, options, add_generation_prompt=True)
    if re.search(rf"({OPENING})\s*$", text) and not options.get(THINKING):
        return f"{text}\n{left_open(text)}\n\n"
    return text


def _applied(processor: Any, messages: list[Any], options: Mapping[str, Any], **ending: bool) -> str:
    template = processor.chat_template
    template = template["default"] if isinstance(template, dict) else template
    if unknown := [name for name in options if name != THINKING and not re.search(rf"\b{re.escape(name)}\b", template)]:
        raise ValueError(f"This model's chat template has no option {unknown[0]!r}.")
    settings = {THINKING: False, **options}
    dated = re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(_TODAY.strftime(call[2])), template)
    settings = {name: value for name, value in settings.items() if name in template} | ending
    settings |= {} if dated == template else {"chat_template": dated}  # a processor may pick another for a video
    text = processor.apply_chat_template(messages, **settings)
    if text.count(_A_LIST_AS_TEXT) > sum(
        part.get("text", "").count(_A_LIST_AS_TEXT) for each in messages for part in each["content"]
    ):
        messages = [_as_one_string(each) if each["role"] in ("system", "developer") else each for each in messages]
        text = processor.apply_chat_template(messages, **settings)
    return text


def _as_one_string(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def question_of(conversation: Conversation) -> str:
    """For a model without chat turns, whose prompt is some pictures, one question and the start of an answer."""
    roles = [message["role"] for message in conversation.messages]
    parts = [part for message in conversation.messages for part in message["content"]]
    is_text = [part["type"] == "text" for part in parts]
    is_one_answer = roles == ["user", "assistant"] and len(conversation.messages[1]["content"]) == 1
    if not (roles == ["user"] or is_one_answer) or is_text != sorted(is_text):
        raise ValueError("This model has no chat turns. A prompt is its pictures, then one question, then any prefill.")
    return "".join(part.get("text", "") for part in conversation.messages[0]["content"])


def last_question(conversation: Conversation) -> tuple[str, ...]:
    """The texts of the user's last turn."""
    turns = [message["content"] for message in conversation.messages if message["role"] == "user"]
    return tuple(text for turn in turns[-1:] for part in turn if (text := part.get("text", "").strip()))
