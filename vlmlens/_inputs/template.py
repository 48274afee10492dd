"""From chat messages to one text, through the model's own chat template."""

import re
from typing import Any

from vlmlens._inputs.messages import Conversation

_OPEN_THOUGHT, _CLOSE_THOUGHT = "<think>", "</think>"


def rendered(processor: Any, conversation: Conversation) -> str:
    """The prompt's text. It ends where the model goes on: after the prefill, or at the start of its turn.

    A template formats a *finished* assistant turn, and may add a space or an empty thought before its text. That
    is right for a prefill such as "The color is". It is wrong for text that the model itself wrote, which shows by
    its leading whitespace or by its thought, so such text goes directly after the opening of the turn.
    """
    *earlier, last = conversation.messages
    if last["role"] != "assistant":
        return processor.apply_chat_template(conversation.messages, add_generation_prompt=True)
    prefill = conversation.prefill.rstrip(" ")
    if earlier and len(last["content"]) == 1 and (prefill[:1].isspace() or "think>" in prefill):
        opening = processor.apply_chat_template(earlier, add_generation_prompt=True)
        before_thought = re.sub(rf"{_OPEN_THOUGHT}\s*$", "", opening)
        is_thinking = before_thought != opening
        if is_thinking and prefill.strip() == _OPEN_THOUGHT:
            return opening
        if is_thinking and prefill.lstrip().startswith(_OPEN_THOUGHT):
            return before_thought + prefill.lstrip()
        if _CLOSE_THOUGHT in prefill if is_thinking else prefill[:1].isspace():
            return opening + prefill
    return processor.apply_chat_template(conversation.messages, continue_final_message=True)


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
