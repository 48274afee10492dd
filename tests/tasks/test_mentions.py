import pytest

from vlmlens._stimuli.mentions import Mentions

CATEGORIES = ["person", "dog", "hot dog", "bus", "car", "cat", "orange", "teddy bear", "bear", "train", "Street_Lamp"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Two WOMEN and their puppies wait for buses.", {"person", "dog", "bus"}),
        ("A hot\ndog, and two teddy bears.", {"hot dog", "teddy bear"}),
        ("The cattle's carpet has many categories. Nobody cares.", set()),
        ("An orange cat. The wall is orange.", {"cat"}),
        ("She holds an orange.", {"orange"}),
        ("Oranges in a train car, under street lamps", {"orange", "train", "Street_Lamp"}),
        ("", set()),
    ],
)
def test_the_objects_that_a_text_names(text, named):
    assert Mentions(CATEGORIES)(text) == named


def test_a_category_of_the_file_wins_over_another_word_for_a_wider_one():
    assert Mentions(["person", "man", "c++"])("A man and a woman") == {"man", "person"}
    assert Mentions(["person", "man"])("A man") == {"man"}
