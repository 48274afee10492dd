"""The judges on distinct answers that SmolVLM-256M and -500M really wrote.

The answers are model-labelled: a language model read each one, without seeing what the judges make of it. The judges
were not changed afterwards. If they are, draw a fresh sample before reporting their agreement.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

from vlmlens._stimuli.judges import read_answer, read_count, same_object

SAMPLE = json.loads((Path(__file__).parent / "labelled_answers.json").read_text())
JUDGES = {
    "objects": lambda text: list(read_answer(text, [])),
    "counts": read_count,
    "pairs": lambda texts: same_object(*texts),
}


def verdict(read, label):
    if read == label:
        return "agrees"
    parts = zip(read, label, strict=True) if isinstance(label, list) else [(read, label)]
    return "unread" if all(ours in (None, theirs) for ours, theirs in parts) else "misread"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("objects", {"agrees": 54, "unread": 3}),
        ("counts", {"agrees": 20}),
        ("pairs", {"agrees": 52, "misread": 4}),
    ],
)
def test_the_agreement_is_what_the_manual_says(kind, expected):
    assert Counter(verdict(JUDGES[kind](each["text"]), each["label"]) for each in SAMPLE[kind]) == expected
