"""Each benchmark's layout gives the task that a plain table of the same rows gives."""

import base64
import io
import json

import datasets
import pandas
import pytest

from tests.plain import picture
from vlmlens import Task
from vlmlens.tasks import _example

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUESTIONS = ["Is there a dog?", "What is it?"]
CHOICES = [["cat", "dog", "it's a bird"], ["1", "2", "None"]]
PLAIN = [
    {"image": f"COCO_val2014_00000{n + 7}.png", "question": QUESTIONS[n], "answer": ["yes", "2"][n]} for n in (0, 1)
]
MULTIPLE = [row | {"choices": CHOICES[n], "answer": "CA"[n]} for n, row in enumerate(PLAIN)]


def png(seed):
    file = io.BytesIO()
    picture(seed).save(file, "PNG")
    return file.getvalue()


def encoded(seed):
    return base64.b64encode(png(seed)).decode()


@pytest.fixture
def folder(tmp_path):
    for seed, row in enumerate(PLAIN):
        picture(seed).save(tmp_path / row["image"])
    return tmp_path


def as_lines(rows):
    return "\n".join(map(json.dumps, rows))


def llava(row):
    turns = [{"from": "human", "value": f"<image>\n{row['question']}"}, {"from": "gpt", "value": row["answer"]}]
    return {"id": "1", "image": row["image"], "conversations": turns}


def openai(seed, row):
    parts = [
        {"type": "text", "text": row["question"]},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(seed)}"}},
    ]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": row["answer"]}]}


JSON = {
    "POPE": as_lines(
        {"question_id": 1, "image": row["image"], "text": row["question"], "label": row["answer"]} for row in PLAIN
    ),
    "an array": json.dumps(PLAIN, indent=2),
    "LLaVA": json.dumps(list(map(llava, PLAIN)), indent=2),
    "OpenAI": as_lines(openai(*each) for each in enumerate(PLAIN)),
    "GQA": json.dumps(
        {
            f"0{n}": {"imageId": str(n + 7), "question": row["question"], "answer": row["answer"]}
            for n, row in enumerate(PLAIN)
        }
    ),
    "rows under a key": json.dumps({"dataset_name": "ours", "data": PLAIN}),
    "an answer from pandas": as_lines([PLAIN[0], PLAIN[1] | {"answer": 2.0}]),
}


@pytest.mark.parametrize("on_windows", [False, True])
@pytest.mark.parametrize("layout", JSON)
def test_a_json_file(folder, layout, on_windows):
    text = "\ufeff" + JSON[layout].replace("\n", "\r\n") if on_windows else JSON[layout]
    (folder / "task.json").write_bytes(text.encode())
    assert Task.of(folder / "task.json").checksum == Task.of(PLAIN, folder=folder).checksum


@pytest.mark.parametrize("name", ["task.tsv", "task.csv", "task.xlsx"])
def test_vlmevalkits_table_with_a_hint_and_a_picture_that_is_given_by_its_index(folder, name):
    rows = [
        {
            "index": n,
            "question": QUESTIONS[n % 2],
            "hint": hint,
            **dict(zip("ABC", CHOICES[n % 2], strict=True)),
            "D": None,
        }
        | {"answer": "CA"[n % 2], "category": "animals", "image": image}
        for n, (hint, image) in enumerate([(None, encoded(0)), (None, encoded(1)), ("Look closely.", "0")])
    ]
    frame = pandas.DataFrame(rows)
    if name.endswith("xlsx"):
        frame.to_excel(folder / name, index=False, startrow=2)
    else:
        frame.to_csv(
            folder / name,
            sep="\t" if name.endswith("tsv") else ";",
            index=False,
            encoding="utf-8-sig",
            lineterminator="\r\n",
        )
    task = Task.of(folder / name)
    assert task[:2].checksum == Task.of(MULTIPLE, folder=folder).checksum
    last = task.examples[2]
    assert last.question.splitlines()[:5] == ["Look closely.", "Is there a dog?", "A. cat", "B. dog", "C. it's a bird"]
    assert last.pictures == task.examples[0].pictures and last.columns["category"] == "animals"


def test_lmms_evals_parquet_in_parts(folder):
    (folder / "data").mkdir()
    for n, row in enumerate(MULTIPLE):
        cells = {
            "question": [f"<image 1> {row['question']}"],
            "options": [str(row["choices"])],
            "answer": [row["answer"]],
        }
        features = datasets.Features(
            dict.fromkeys(cells, datasets.Value("string")) | {"image_1": datasets.Image(), "image_2": datasets.Image()}
        )
        part = datasets.Dataset.from_dict(cells | {"image_1": [picture(n)], "image_2": [None]}, features)
        part.to_parquet(folder / "data" / f"test-0000{n}-of-00002.parquet")
    assert Task.of(folder / "data").checksum == Task.of(MULTIPLE, folder=folder).checksum
    with pytest.warns(UserWarning, match="one of 2 parts"):
        Task.of(folder / "data" / "test-00000-of-00002.parquet")


@pytest.mark.parametrize("answers", [["C", "A"], ["(c)", "(a)"], [2, 0], ["3", "1"], ["It's a bird", "1"]], ids=str)
@pytest.mark.parametrize("spelt", [list, str, json.dumps, "|".join, lambda own: dict(zip("ABC", own, strict=True))])
def test_a_choice_is_given_by_its_letter_number_or_text(folder, answers, spelt):
    rows = [row | {"choices": spelt(row["choices"]), "answer": answers[n]} for n, row in enumerate(MULTIPLE)]
    assert Task.of(rows, folder=folder).checksum == Task.of(MULTIPLE, folder=folder).checksum


def test_an_answer_that_could_mean_two_choices_is_refused(folder):
    rows = [row | {"answer": 1} for row in MULTIPLE]
    with pytest.raises(ValueError, match="answer_index=YOURS or answer_number=YOURS"):
        Task.of(rows, folder=folder)
    assert Task.of(rows, folder=folder, columns={"answer_index": "answer"}).answers == ["B", "B"]


def test_rotated_choices_keep_the_right_one(folder):
    task = Task.of(MULTIPLE, folder=folder)
    for row in (task.rotated(1).examples[0], task.examples[0].counterfactual):
        assert (
            row.answer != "C"
            and f"{row.answer}. it's a bird" in row.question
            and sorted(row.choices) == sorted(CHOICES[0])
        )


@pytest.mark.parametrize("given", ["v2_OpenEnded_mscoco_val2014_questions.json", "v2_mscoco_val2014_annotations.json"])
def test_vqas_two_files(folder, given):
    questions = [{"image_id": n + 7, "question": text, "question_id": 70 + n} for n, text in enumerate(QUESTIONS)]
    people = [{"answer": "red" if n < 7 else "crimson", "answer_id": n} for n in range(10)]
    annotations = [
        {"question_id": 71 - n, "answer_type": "other", "multiple_choice_answer": "red", "answers": people}
        for n in (0, 1)
    ]
    (folder / "v2_OpenEnded_mscoco_val2014_questions.json").write_text(
        json.dumps({"data_subtype": "val2014", "questions": questions})
    )
    (folder / "v2_mscoco_val2014_annotations.json").write_text(
        json.dumps({"data_subtype": "val2014", "annotations": annotations})
    )
    _, row = Task.of(folder / given).examples
    assert (row.answer, len(row.answers), row.columns["answer_type"]) == ("red", 10, "other")
    assert row.pictures[0].load().tobytes() == picture(1).tobytes() and row.question.endswith("short phrase.")


def test_scienceqa_with_its_folders_splits_and_rows_in_text(tmp_path):
    (tmp_path / "test" / "5").mkdir(parents=True)
    picture(0).save(tmp_path / "test" / "5" / "image.png")
    row = {"question": "Which?", "choices": CHOICES[0], "answer": 0, "hint": "", "image": "image.png", "split": "test"}
    (tmp_path / "problems.json").write_text(
        json.dumps({"5": row, "6": row | {"image": None, "split": "val", "answer": 2}})
    )
    with pytest.warns(UserWarning, match="have no picture"), pytest.warns(UserWarning, match="splits test, val"):
        task = Task.of(tmp_path / "problems.json")
    assert task.answers == ["A", "C"] and len(task.only({"split": "test"}).examples[0].pictures) == 1


@pytest.mark.parametrize("cell", ["['red', 'red', 'crimson']", "['red' 'red' 'crimson']", '["red", "red", "crimson"]'])
def test_several_answers_and_a_box_of_sizes(folder, cell):
    (row,) = Task.of([PLAIN[0] | {"answer": cell, "x": 1, "y": 2, "w": 10, "h": 20}], folder=folder).examples
    assert row.answers == ("red", "red", "crimson") and row.box == (1, 2, 11, 22)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"context": "It is night."}, "'context' .* is not used"), ({"answer": None}, "have no answer")],
)
def test_what_is_left_out_is_named(folder, row, message):
    with pytest.warns(UserWarning, match=message):
        Task.of([PLAIN[0], PLAIN[1] | row], folder=folder)


def test_a_large_tables_pictures_are_read_only_when_they_are_needed(folder, model, monkeypatch):
    monkeypatch.setattr("vlmlens.tasks._tables.reading.PICTURES_CHECKED_AT_ONCE", 1)
    loads, load = [], _example.load_image
    monkeypatch.setattr(_example, "load_image", lambda source: loads.append(source) or load(source))
    (folder / PLAIN[1]["image"]).write_bytes(b"damaged")
    task = Task.of(PLAIN * 5, folder=folder)
    assert task.checksum and repr(task) and not loads
    assert len(model.prepare(task[::2])) == 5 and len(loads) == 1
    with pytest.raises(ValueError, match=r"5 bad row(?s:.*)row 1: .*not an image"):
        model.prepare(task)


def test_a_tsv_whose_rows_leave_out_their_empty_cells_and_paths_that_begin_with_a_slash(tmp_path):
    for name in "ab":
        picture(ord(name)).save(tmp_path / f"{name}.png")
    lines = ["question\tanswer\timage_1\timage_2", "Which?\tx\ta.png\tb.png", "What?\ty\t/a.png", "Who?\tz\tb.png"]
    (tmp_path / "task.tsv").write_text("\n".join(lines))
    assert [len(example.pictures) for example in Task.of(tmp_path / "task.tsv").examples] == [2, 1, 1]
