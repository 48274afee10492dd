"""Which kinds of object a text names, by the rules of CHAIR (Rohrbach et al., 2018)."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from vlmlens.tasks._wording import IRREGULAR_PLURALS

# Other words for COCO's categories. Any category is also named by its own name, and by each word's plural.
_OTHER_WORDS = {
    "person": "people, man, men, woman, women, boy, girl, child, children, kid, lady, guy, baby, player, skier, surfer,"
    " snowboarder, skateboarder, rider, pedestrian, batter, catcher, umpire, chef, officer, passenger, individual",
    "bicycle": "bike",
    "car": "taxi, sedan, suv, van, automobile",
    "motorcycle": "motorbike, motor bike, dirt bike, scooter, moped",
    "airplane": "plane, aeroplane, aircraft, jet, airliner",
    "train": "locomotive, tram",
    "truck": "lorry, pickup",
    "boat": "ship, sailboat, canoe, kayak, yacht, ferry",
    "traffic light": "traffic signal, stoplight, stop light, streetlight, street light",
    "fire hydrant": "hydrant",
    "bird": "duck, goose, geese, pigeon, seagull, parrot, swan, owl",
    "cat": "kitten",
    "dog": "puppy",
    "horse": "pony, foal",
    "sheep": "lamb",
    "cow": "cattle, bull, calf, calves, ox",
    "handbag": "purse",
    "tie": "necktie, bow tie",
    "suitcase": "luggage",
    "skis": "ski",
    "sports ball": "ball",
    "baseball bat": "bat",
    "baseball glove": "mitt",
    "tennis racket": "racket, racquet",
    "cup": "mug",
    "knife": "knives",
    "sandwich": "burger, hamburger",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "cake": "cupcake",
    "chair": "armchair, stool, seat",
    "couch": "sofa",
    "potted plant": "houseplant",
    "dining table": "table",
    "tv": "television, monitor",
    "mouse": "mice",
    "cell phone": "phone, cellphone, smartphone",
    "oven": "stove",
    "microwave": "microwave oven",
    "toilet": "toilet bowl, toilet seat",
    "refrigerator": "fridge",
    "teddy bear": "teddy, stuffed bear",
    "hair drier": "hair dryer, hairdryer",
}
# In these, a word that would name an object does not: a baby elephant is no person, and a train track no train.
_QUALIFIERS = (
    r"(?:baby|babies|adults?) (?=(?:bird|cat|dog|horse|sheep|cow|elephant|bear|zebra|giraffe|animal|cub)s?\b)",
    r"passengers? (?=(?:jet|train)s?\b)",
    r"(?:home plate|train track)s?\b",
)
_COCO = {
    *_OTHER_WORDS,
    *("bus", "stop sign", "parking meter", "bench", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella"),
    *("frisbee", "snowboard", "kite", "skateboard", "surfboard", "bottle", "wine glass", "fork", "spoon", "bowl"),
    *("banana", "apple", "orange", "broccoli", "carrot", "pizza", "bed", "laptop", "remote", "keyboard", "toaster"),
    *("sink", "book", "clock", "vase", "scissors", "toothbrush"),
}


def words_for(category: str) -> list[str]:
    """The category's own name first."""
    name = " ".join(category.lower().replace("_", " ").split())
    return [name, *filter(None, _OTHER_WORDS.get(name, "").split(", "))]


class Mentions:
    """Finds every mention of some categories in a text. The longest phrase wins, so that a hot dog is no dog."""

    def __init__(self, categories: Iterable[str], synonyms: str | os.PathLike[str] | None = None) -> None:
        """Each line of the file `synonyms` has a category and then its other words, with commas between."""
        words = {category: words_for(category) for category in categories}
        if synonyms is not None:
            lines = Path(synonyms).expanduser().read_text(encoding="utf-8-sig").lower().splitlines()
            listed = {own[0]: own for line in lines if (own := list(filter(None, map(str.strip, line.split(",")))))}
            words = {category: listed.pop(own[0], own[:1]) for category, own in words.items()} | listed
        meanings = {word: category for category, own in words.items() for word in own[1:]}
        meanings |= {own[0]: category for category, own in words.items()}
        plurals = {plural: word for plural, word in IRREGULAR_PLURALS.items() if word in meanings}
        self._meanings = {plural: meanings[word] for plural, word in plurals.items()} | meanings
        self._words = sorted(self._meanings, key=len, reverse=True)
        named = "|".join(f"({_forms(word)})" for word in self._words)
        self._pattern = re.compile(rf"\b(?:{'|'.join(_QUALIFIERS)}|(?:{named})\b)")

    def __call__(self, text: str) -> list[str]:
        text = " ".join(text.lower().split())
        if re.search(r"\btoilets?\b", text):  # its seat is no chair
            text = re.sub(r"\bseats?\b", "", text)
        found = (match.lastindex for match in self._pattern.finditer(text))
        return [self._meanings[self._words[group - 1]] for group in found if group]


def categories_for(objects: Iterable[str]) -> list[str]:
    """A table lists only what is there. If that is all COCO's, any other of COCO's objects can be hallucinated too."""
    named = set(objects)
    return sorted(_COCO if named <= _COCO else named)


def _forms(word: str) -> str:
    plural = (
        f"{word[:-1]}ies"
        if re.search("[^aeiou]y$", word)
        else word + ("es" if re.search("(s|x|ch|sh)$", word) else "s")
    )
    return f"{re.escape(plural)}|{re.escape(word)}"
