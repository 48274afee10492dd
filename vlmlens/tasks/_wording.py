"""When two wordings are one answer, as VQA's scorer has it: case, articles, marks and number words do not count."""

import re
import unicodedata
from functools import lru_cache

NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
DIGITS = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
IRREGULAR_PLURALS = {
    "men": "man",
    "women": "woman",
    "people": "person",
    "children": "child",
    "mice": "mouse",
    "geese": "goose",
    "knives": "knife",
    "calves": "calf",
}


def straightened(text: str) -> str:
    """Of the same length, so that a place in it is a place in the text."""
    return text.translate({0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2212: "-"})


@lru_cache(maxsize=4096)  # every reply is compared with the same few answers
def answer_key(answer: str) -> str:
    """A form that is equal for wordings of one answer. Digits that begin with 0, as in 007, stay as they are."""
    text = " ".join(unicodedata.normalize("NFC", straightened(answer)).lower().split())
    text = re.sub(r"^\(([a-z])\)$", r"\1", text.rstrip(".!") or text)
    text = re.sub(r"^(?:a|an|the) (?=\S)", "", text)
    if text in NUMBER_WORDS:
        return str(NUMBER_WORDS.index(text))
    if re.fullmatch(DIGITS, text):
        return re.sub(r"\.0+$|(\.\d*[1-9])0+$", lambda match: match[1] or "", text.replace(",", ""))
    return text


def vqa_key(answer: str) -> str:
    """VQA goes further: marks part words, and articles and number words are dealt with anywhere in a phrase."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|'", "", straightened(answer).lower())
    words = (
        word for word in re.sub(r"[;/\[\]\"{}()=+\\_><@`,?!-]", " ", text).split() if word not in ("a", "an", "the")
    )
    numbers = {word: str(number) for number, word in enumerate(NUMBER_WORDS[:11])} | {"none": "0"}
    return " ".join(numbers.get(word, word) for word in words)


def singular(word: str) -> str:
    """A form that a noun shares with its plural."""
    word = re.sub(r"(?<=\w\w)ies$", "y", IRREGULAR_PLURALS.get(word, word))
    return re.sub(r"(?<=ss|ch|sh)es$|(?<=bus|lus)es$|(?<=x)es$|(?<=[^su])s$", "", word)
