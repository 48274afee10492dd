import pytest

from vlmlens._stimuli.judges import first_object, read_answer, read_count, same_object


@pytest.mark.parametrize(
    ("text", "color", "shape"),
    [
        ("The object directly above the red circle is blue.", "blue", None),
        ("The color of the object that is directly left of the red star is green", "green", None),
        ("The object to the right of the red circle is a blue square.", "blue", "square"),
        ("In this image, the circle is red.", "red", "circle"),
        (" blue rectangle", "blue", "square"),
        (" green circles", "green", "circle"),
        (" Grey crosses and a red star", "gray", "cross"),
        (" yellow plus sign", "yellow", "cross"),
        (" red circle that is large", "red", "circle"),
        ("Answer: Purple", "purple", None),
        ("The color of the object that is directly above the red", None, None),
        ("The circle is not red.", None, None),
        ("Directly above the red circle, there is a blue square.", "blue", "square"),
        ("The shape above the red circle appears to be blue.", "blue", None),
        ("The shape directly above the red circle is", None, None),
        ("red circle that is surrounded by white", "red", "circle"),
        ("Looking at the image, the circle is red.", "red", "circle"),
        ("Sure, it is blue.", "blue", None),
        ("Red circle with no outline", "red", "circle"),
        ("There is no red circle.", None, None),
    ],
)
def test_colours_and_shapes(text, color, shape):
    assert read_answer(text, []) == (color, shape)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("There are three", 3),
        ("The answer is 5.", 5),
        ("Answer:\n1. Red circle\n2. Blue star\n3. Green cross\nTotal: 3", 3),
        ("1. a 2. b\n**Answer:** 2.", 2),
        ("1. Red circle\n2. Blue star\nAnswer: 2. That is all.", 2),
        ("The total count of unique colored objects is 4.", 4),
        ("Answer: four", 4),
        ("5.", 5),
        ("1. red", None),
        ("1. Red circle\n2. Blue square\n3.", None),
        ("1. One red circle\n2. One blue square", None),
        ("Answer: 5\nEach one has a count of one.", 5),
        ("The total is 2 + 3 = 5.", 5),
        ("Answer:\n1. Red circle\n2. Blue star", None),
        ("I see 2 circles and 3 squares", None),
        ("Answer: TOTAL_COUNT", None),
    ],
)
def test_counts(text, count):
    assert read_count(text) == count


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" black and white cat 2. a", "black and white cat"),
        (" large, brown dog", "large, brown dog"),
        (" pair of skis, 2. a", "pair of skis"),
        (" white sink, 2. a", "white sink"),
        (" man surfing a wave", "man"),
        (" tall building with a clock", "tall building"),
        (" cat and a dog", "cat"),
        (" orange, 2. a", "orange"),
        (" 3", None),
        (" fluffy, white dog", "fluffy, white dog"),
        (" black & white cat", "black & white cat"),
        (" orange and a banana", "orange"),
    ],
)
def test_the_first_object(text, name):
    assert first_object(text) == name


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("pair of skis", "pair of gloves", False),
        ("man", "man surfing a wave", True),
        ("red bus", "buses", True),
        ("glass", "wine glasses", True),
        ("cat", None, False),
        ("house", "houses", True),
        ("puppy", "puppies", True),
        ("man", "men", True),
    ],
)
def test_the_same_object(first, second, is_same):
    assert same_object(first, second) == is_same
