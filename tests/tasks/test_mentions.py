import pytest

from vlmlens._stimuli.mentions import Mentions, categories_for
from vlmlens.studies._tallies import Captions, levels

CATEGORIES = ["person", "dog", "hot dog", "bus", "car", "cat", "orange", "teddy bear", "bear", "train", "Street_Lamp"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Two WOMEN and their puppies wait for buses.", {"person", "dog", "bus"}),
        ("A hot\ndog, and two teddy bears.", {"hot dog", "teddy bear"}),
        ("The cattle's carpet has many categories. Nobody cares.", set()),
        ("A baby bear near a passenger train and its train tracks", {"bear", "train"}),
        ("A baby and a passenger", {"person"}),
        ("Oranges in a train, under street lamps", {"orange", "train", "Street_Lamp"}),
        ("", set()),
    ],
)
def test_the_objects_that_a_text_names(text, named):
    assert set(Mentions(CATEGORIES)(text)) == named


def test_a_category_of_the_file_wins_over_another_word_for_a_wider_one():
    assert set(Mentions(["person", "man", "c++"])("A man and a woman")) == {"man", "person"}
    assert set(Mentions(["person", "man"])("A man")) == {"man"}


def test_chair_counts_every_mention_and_trusts_the_reference_captions(tmp_path):
    (tmp_path / "words.txt").write_text("cat, tabby\ntoilet\nchair, seat\ndog\nperson, man\n")
    mentions = Mentions(["cat"], tmp_path / "words.txt")
    texts = ["A tabby, a dog and another dog. Two men.", "The seat of a toilet, and a kitten."]
    found = levels(Captions.of(mentions, [{"cat"}, {"toilet", "cat"}], [["A man"], []], texts).tallies())
    expected = {"CHAIR by object": 2 / 5, "CHAIR by caption": 1 / 2, "recall": 3 / 4}
    assert {name: float(found[name].mean) for name in expected} == pytest.approx(expected)
    assert len(categories_for(["cat"])) == 80 and categories_for(["cat", "tumour"]) == ["cat", "tumour"]
