"""The judge, against the rules that the benchmarks' own scorers document."""

import pytest

from vlmlens.tasks._example import Example
from vlmlens.tasks._judge import Judge

ANIMALS = ("a cat", "dog", "hot dog", "bird")
OTHERS = [Example("", (), "Else?", (answer,)) for answer in ("blue", "yes", "dog")]


def credit(reply, answers, choices=(), question="What?"):
    row = Example("", (), question, (answers,) if isinstance(answers, str) else tuple(answers), choices)
    return Judge([row, *OTHERS])(reply, row).credit


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("(c)", "Answer: c"),
        ("the cat", "Cat."),
        ("2281", "2,281"),
        ("3", "Three"),
        ("three", "There are 3 dogs."),
        ("2.50", "2.5"),
        ("men’s", "men's"),
        ("red", "It looks blue at first</think> Red"),
        ("no", "No, there is no dog."),
        ("no", "There is not a dog in the image. Yes."),
        ("Yes", "There is a dog on the left."),
        ("yes", "In this picture, yes."),
        ("-4", "The answer is -4."),
    ],
)
def test_right(answer, reply):
    assert credit(reply, answer) == 1


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("no", "I have no way to tell", None),
        ("yes", "Yes or no?", None),
        ("yes", "The picture shows a street.", None),
        ("one", "The one on the left has three", 0),
        ("red", "never red", 0),
        ("red", "<think>It is red", None),
        ("red", "Giraffe.", 0),
        ("red", "The picture shows a large giraffe.", None),
        ("3", "3.5", 0),
        ("3", "Either 3 or 4", None),
        ("007", "7", 0),
    ],
)
def test_wrong_and_unread_are_told_apart(answer, reply, expected):
    assert credit(reply, answer) == expected


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *(
            (reply, "C")
            for reply in ("C", " c.", "(C) hot dog", "**C**", "Answer: C", "The correct answer is C. A dog is no food.")
        ),
        *(
            (reply, "C")
            for reply in ("Hot dog.", "It is a hot dog", "Not A. The answer is C", r"So \boxed{C}", "I pick C")
        ),
        ("A", "A"),
        ("A is correct.", "A"),
        ("A bird.", "D"),
        ("The answer is a dog", "B"),
        *((reply, None) for reply in ("A or B", "E", "A dog and a bird", "It is not a dog", "")),
    ],
)
def test_choices(reply, letter):
    credits = {each: credit(reply, each, ANIMALS) for each in "ABCD"}
    assert credits == {each: letter and float(each == letter) for each in "ABCD"}


def test_choices_that_are_written_into_the_question():
    question = "Which? Options: A: cat, B: dog, C: bird"
    assert [credit(reply, "B", question=question) for reply in ("B", "Dog.", "A bird", "D")] == [1, 1, 0, None]


@pytest.mark.parametrize(("people", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqas_soft_accuracy(people, expected):
    assert credit("The Two-Door cars.", ["2 door cars"] * people + ["bus"] * (10 - people)) == pytest.approx(expected)


def test_any_of_several_answers_is_right():
    assert [credit(reply, ["red", "red", "crimson"]) for reply in ("Crimson", "It is red.", "Blue")] == [1, 1, 0]
