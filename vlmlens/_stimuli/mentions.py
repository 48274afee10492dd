"""Which kinds of object a text names."""

import re
from collections.abc import Iterable

# Other words for COCO's categories. Any category is also named by its own name, and by each word's plural.
_OTHER_WORDS = {
    "person": "people, man, men, woman, women, boy, girl, child, children, kid, lady, guy, baby, player, skier, surfer,"
    " snowboarder, skateboarder, rider, pedestrian, batter, catcher, umpire, chef, officer, passenger, individual",
    "bicycle": "bike",
    "car": "taxi, sedan, suv, van, automobile",
    "motorcycle": "motorbike, motor bike, dirt bike, scooter, moped",
    "airplane": "plane, aeroplane, aircraft, jet, airliner",
    "train": "locomotive, tram, train car",
    "truck": "lorry, pickup",
    "boat": "ship, sailboat, canoe, kayak, yacht, ferry",
    "traffic light": "traffic signal, stoplight",
    "fire hydrant": "hydrant",
    "bird": "duck, goose, geese, pigeon, seagull, parrot, swan, owl",
    "cat": "kitten",
    "dog": "puppy",
    "horse": "pony, foal",
    "sheep": "lamb",
    "cow": "cattle, bull, calf, calves, ox",
    "handbag": "purse",
    "tie": "necktie",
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
    "chair": "armchair, stool",
    "couch": "sofa",
    "potted plant": "houseplant",
    "dining table": "table",
    "tv": "television, monitor",
    "mouse": "mice",
    "cell phone": "phone, cellphone, smartphone",
    "oven": "stove",
    "microwave": "microwave oven",
    "toilet": "toilet bowl",
    "refrigerator": "fridge",
    "teddy bear": "teddy, stuffed bear",
    "hair drier": "hair dryer, hairdryer",
}
_ALSO_A_COLOUR = {"orange": r"oranges|orange(?=\s*(?:[.,;]|$))(?<=an orange)"}


def words_for(category: str) -> list[str]:
    """The category's own name first."""
    name = " ".join(category.lower().replace("_", " ").split())
    return [name, *filter(None, _OTHER_WORDS.get(name, "").split(", "))]


class Mentions:
    """Finds categories in a text. The longest phrase wins, so that a hot dog is no dog."""

    def __init__(self, categories: Iterable[str]) -> None:
        words = {category: words_for(category) for category in categories}
        meanings = {word: category for category, own in words.items() for word in own[1:]}
        meanings |= {own[0]: category for category, own in words.items()}
        self._words = sorted(meanings, key=len, reverse=True)
        self._meanings = meanings
        self._pattern = re.compile(rf"\b(?:{'|'.join(f'({_forms(word)})' for word in self._words)})\b")

    def __call__(self, text: str) -> set[str]:
        matches = self._pattern.finditer(" ".join(text.lower().split()))
        return {self._meanings[self._words[(match.lastindex or 0) - 1]] for match in matches}


def _forms(word: str) -> str:
    if word in _ALSO_A_COLOUR:
        return _ALSO_A_COLOUR[word]
    plural = (
        f"{word[:-1]}ies"
        if re.search("[^aeiou]y$", word)
        else word + ("es" if re.search("(s|x|ch|sh)$", word) else "s")
    )
    return f"{re.escape(plural)}|{re.escape(word)}"
