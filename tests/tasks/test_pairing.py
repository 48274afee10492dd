"""Reading replies, splitting by picture, and choosing sources."""

import numpy as np
import pytest

from tests.plain import picture
from vlmlens._inputs.originals import Original
from vlmlens.tasks._example import Example, TablePicture
from vlmlens.tasks._halves import split_by_picture
from vlmlens.tasks._judge import Judge
from vlmlens.tasks._replies import ReplyReader

ANSWERS = ["red", "Blue", "circle", "1", "10", "007", "A", "no", "traffic light", "light", "红"]
QUESTION = "What color is the circle?"


@pytest.fixture
def reader(model):
    offered = {"Anything?": ANSWERS, "Shape?": ["circle", "star"]}
    rows = [Example("", (), question, (answer,)) for question, answers in offered.items() for answer in answers]
    return ReplyReader(Judge(rows), model._prompter.vocabulary, frozenset([model.tokenizer.eos_token_id]))


def read(reader, text, ending="</s>"):
    return reader.read(reader.vocabulary.encode_after("a", text + ending), Example("", (), QUESTION, ("red",)))


@pytest.mark.parametrize(
    ("text", "answer", "lead_in"),
    [
        (" Red.", "red", ""),
        (" The circle is blue.", "blue", " The circle is"),
        (" Circle", "circle", ""),
        (' It says "007"', "007", ' It says "'),
        (" 10.", "10", ""),
        (" There is 1 dog", "1", " There is"),
        (" A traffic light.", "traffic light", " A"),
        (" A. red", "a", ""),
        (" A is correct.", "a", ""),
        (" In the image, it is red.", "red", " In the image, it is"),
        (" Sure! Red.", "red", " Sure!"),
        *(
            (text, None, "")
            for text in (" Neither red nor blue", " It isn’t red", " red or blue", " 1/2", " Teal, red")
        ),
        (" No, it is red", "no", ""),
        ("是红色", "红", "是"),
        *((text, None, "") for text in (" 1.5", " 100", " -1", " 7", " Reddish", " red-brown", " It is not red")),
        *((text, None, "") for text in (" Green and red", " Green. Red", " I see a dog", "")),
    ],
)
def test_the_answer_in_a_reply(reader, text, answer, lead_in):
    reply = read(reader, text)
    if answer is None:  # a short reply is read as it stands
        assert reply.answer not in map(str.lower, ANSWERS) and not reply.credit
    else:
        assert (reply.answer, reader.vocabulary.decode(reply.lead_in)) == (answer, lead_in)


def test_only_a_questions_own_answers_count(reader):
    assert (
        reader.read(reader.vocabulary.encode_after("a", " A red circle."), Example("", (), "Shape?", ("star",))).answer
        == "circle"
    )


def test_an_answer_that_was_cut_off_is_none(reader):
    assert read(reader, " It is 1", ending="").answer is None


@pytest.mark.parametrize(
    ("base", "source", "answer", "rival"),
    [
        (" Red.", " Blue.", "blue", " Blue."),
        (" Red.", " It is blue.", "blue", " Blue."),
        (" It is red.", " Blue.", "Blue", " blue."),
        (" It is red.", " It is very dark teal.", None, " very dark teal.</s>"),
        (" 1.", " 10.", "10", " 10."),
    ],
)
def test_the_rival_is_spelt_as_it_would_be_in_the_base(reader, base, source, answer, rival):
    assert reader.vocabulary.decode(reader.rival_tokens(read(reader, base), read(reader, source), answer)) == rival


def example(pictures, source=None, question="?", answer="red"):
    shown = tuple(TablePicture.of(Original.of(picture(int(number), (9, 9)))) for number in pictures)
    return Example("", shown, question, (answer,), source=source and example(source))


def pictures_of(rows, examples):
    return {
        picture for row in rows for each in (examples[row], examples[row].source) if each for picture in each.pictures
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_halves_share_no_picture(seed):
    rng = np.random.default_rng(seed)
    examples = {row: example(rng.choice(90, rng.integers(1, 3)), [rng.integers(90)] * (seed % 2)) for row in range(24)}
    halves = split_by_picture(examples, rng)
    assert min(map(len, halves[:2])) >= 6
    assert pictures_of(halves.ranking, examples).isdisjoint(pictures_of(halves.held_out, examples))


def test_a_ring_of_sources_is_cut_and_one_source_for_all_is_no_link():
    ring = {row: example([row], [(row + 1) % 20]) for row in range(20)}
    halves = split_by_picture(ring, np.random.default_rng(0))
    assert (len(halves.ranking), len(halves.held_out)) == (9, 9)
    assert pictures_of(halves.ranking, ring).isdisjoint(pictures_of(halves.held_out, ring))
    halves = split_by_picture({row: example([row], [99]) for row in range(20)}, np.random.default_rng(0))
    assert (len(halves.ranking), len(halves.held_out)) == (10, 10)


def test_the_two_rows_of_a_question_stay_together():
    examples = {row: example([row], question=str(row // 2), answer=str(row % 2)) for row in range(24)}
    halves = split_by_picture(examples, np.random.default_rng(0))
    assert sum(row ^ 1 in half for half in halves[:2] for row in half) >= 20
