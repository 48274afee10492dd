"""A table gives one task however it was saved, or a message that names the cause and the line."""

import json
import unicodedata

import datasets
import pandas
import pytest

from tests.plain import picture
from vlmlens import Task

ROWS = [
    {"image": "my pictures/café.png", "question": "What, then?", "answer": "007"},
    {"image": "my pictures/b.png", "question": "How many?", "answer": "3"},
    {"image": "my pictures/c.png", "question": "何色?", "answer": "None"},
]
CLEAN = """image,question,answer
my pictures/café.png,"What, then?",007
my pictures/b.png,How many?,3
my pictures/c.png,何色?,None
"""
SAVED = {
    "a byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace('"What; then?"', "What, then?"),
    "tabs": CLEAN.replace(",", "\t").replace("What\t", "What,"),
    "other letter case and spaces": CLEAN.replace("image,question,answer", " Image , QUESTION,Answer "),
    "spaces after commas": CLEAN.replace("png,", "png, ").replace(",3", ", 3 "),
    "no-break spaces": CLEAN.replace("How many", "How\N{NO-BREAK SPACE}many"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,\n\n"),
    "a title": "My questions; and answers,,\n\n" + CLEAN,
    "Windows paths": CLEAN.replace("my pictures/", ".\\My Pictures\\").replace("b.png", "B.PNG"),
    "another computer's paths": CLEAN.replace("my pictures/", "C:\\Users\\me\\my pictures\\"),
    "decomposed accents": CLEAN.replace("café", unicodedata.normalize("NFD", "café")),
    "an index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my pictures").mkdir()
    for seed, row in enumerate(ROWS):
        picture(seed).save(tmp_path / row["image"])
    return tmp_path


def read(folder, text, name="task.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Task.of(folder / name, **options)


def test_cells_stay_as_typed(folder):
    task = read(folder, CLEAN)
    assert [(row.place, row.answer) for row in task.examples] == [
        ("line 2", "007"),
        ("line 3", "3"),
        ("line 4", "None"),
    ]
    assert task.examples[1].pictures[0].load().tobytes() == picture(1).tobytes()
    assert task.checksum != read(folder, CLEAN.replace("007", "7")).checksum
    line = '{"image": "my pictures/b.png", "question": "How much?", "answer": 3.50}'
    assert read(folder, line, "task.jsonl").examples[0].answer == "3.50"


@pytest.mark.parametrize("way", SAVED)
def test_a_spreadsheets_file_is_the_clean_one(folder, way):
    assert read(folder, SAVED[way]).checksum == read(folder, CLEAN).checksum


def test_every_form_of_table_is_the_same_task(folder):
    frame = pandas.DataFrame(ROWS, index=[7, 3, 5])
    frame.to_parquet(folder / "task.parquet")
    features = {
        "img": datasets.Image(),
        "question": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["None", "3", "007"]),
    }
    columns = {
        "img": [picture(seed) for seed in (2, 1, 0)],
        "question": frame["question"].tolist()[::-1],
        "label": [0, 1, 2],
    }
    data_set = datasets.Dataset.from_dict(columns, datasets.Features(features)).select([2, 1, 0])
    tasks = [
        read(folder, "\n\n".join(map(json.dumps, ROWS)), "task.jsonl"),
        Task.of(folder / "task.parquet"),
        Task.of(frame, folder=folder),
        Task.of(frame.assign(image=[picture(seed) for seed in range(3)])),
        Task.of(ROWS, folder=folder),
        Task.of(data_set, columns={"image": "img", "answer": "label"}),
        read(folder, CLEAN.replace("question", "My Prompt"), columns=["question=my prompt"]),
    ]
    assert {task.checksum for task in tasks} == {read(folder, CLEAN).checksum}


def test_several_pictures_boxes_and_sources(folder):
    b, c = (row["image"] for row in ROWS[1:])
    rest = {"question": "Which?", "answer": 2.0, "source_question": "And now?", "box_image": 1}
    spellings = [
        {"image": [b, c], "box": [2, 3, 20, 30]},
        {"image": f"{b} | {c}", "box": "2, 3, 20, 30"},
        {"image": str([b, c]), "box": "[2.0 3.0 20 30]"},
        {"image": [b, c], "box_xywh": [2, 3, 18, 27]},
        {"image": [b, c], "xmin": 2, "ymin": 3, "xmax": 20, "ymax": 30},
        {"image": b, "image_2": c, "x0": "2", "y0": 3, "x1": 20, "y1": 30},
    ]
    tasks = [Task.of([rest | spelling], folder=folder) for spelling in spellings]
    (row,) = tasks[0].examples
    assert len({task.checksum for task in tasks}) == 1
    assert (len(row.pictures), row.answer, row.box, row.box_image) == (2, "2", (2, 3, 20, 30), 1)
    assert (row.source.pictures, row.source.question, row.source.answer) == (row.pictures, "And now?", None)


def test_every_bad_row_is_named_by_its_line(folder):
    (folder / "broken.png").write_bytes(b"not a picture")
    good = "my pictures/b.png"
    lines = [
        "A title",
        "image,question,answer,box,source_answer",
        f'{good},"On two\nlines?",yes,,',
        "lost.png,Why?,yes,,",
        "broken.png,Why?,yes,,",
        f"{good},Why, though, is it, so?,yes",
        f"{good},Why?,yes,0.1 0.1 0.5 0.5",
        f"{good},Why?,yes,100 100 900 900",
        f"{good},Why?,yes,,no",
    ]
    with pytest.raises(ValueError, match="6 bad row") as error:
        read(folder, "\n".join(lines))
    causes = [
        "no picture",
        "not an image",
        "more cells",
        "normalised",
        "outside",
        "no source_image",
    ]
    for line, (message, cause) in enumerate(zip(str(error.value).splitlines()[1:], causes, strict=True), 5):
        assert message.startswith(f"line {line}:") and cause in message


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (CLEAN.encode("utf-16"), "task.csv", "not UTF-8"),
        (CLEAN.replace("何色", "").encode("cp1252"), "task.csv", "Line 2 .* not UTF-8"),
        (CLEAN.replace("question", "prompt"), "task.csv", "--columns question=YOURS"),
        (CLEAN.replace("image", "file"), "task.csv", "--columns image=file"),
        (CLEAN.replace("answer\n", "answer,Answer\n"), "task.csv", "more than one column 'answer'"),
        (CLEAN.replace('then?"', "then?"), "task.csv", "line 2: a quote"),
        ("", "task.csv", "no rows"),
        ("image,question,answer\n,Why?,yes", "task.csv", "image column .* is empty"),
        (
            CLEAN.replace("answer", "answer,prefill").replace("How many?,3", "Two, or 3?,3,"),
            "task.csv",
            "line 3: it has more",
        ),
        (CLEAN, "task.xlsx", "cannot be read as an Excel"),
        (CLEAN, "task.xls", "Save it as one of those"),
        (
            CLEAN.replace("answer", "answer,prefill").replace("How many?", "Two, or 3?"),
            "task.csv",
            "line 3: it has more cells than most",
        ),
        (CLEAN, "task.parquet", "cannot be read as Parquet"),
        (json.dumps(ROWS, indent=1)[:-9], "task.json", r"line \d+: this is not JSON"),
        (CLEAN + "lost.png,Why?,yes\n" * 100, "task.csv", "limit of 100 rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_table_names_the_cause(folder, content, name, cause, monkeypatch):
    monkeypatch.setattr("vlmlens.tasks._tables.files.MAX_ROWS", 100)
    with pytest.raises(ValueError, match=cause):
        read(folder, content, name)


@pytest.mark.parametrize(
    ("column", "cell", "advice"), [("image_b", "b.png", "image2"), ("bbox", [1, 2, 3, 4], "box_xywh")]
)
def test_a_column_that_seems_meant_for_us_is_not_passed_over_in_silence(folder, column, cell, advice):
    with pytest.warns(UserWarning, match=advice):
        Task.of([ROWS[0] | {column: cell}], folder=folder)


def test_a_misspelt_column_and_a_changed_picture_are_noticed(folder):
    with pytest.warns(UserWarning, match="'Prefil' .* Is it 'prefill'"):
        task = read(folder, CLEAN.replace("answer\n", "answer,Prefil\n"))
    picture(9).save(folder / ROWS[0]["image"])
    with pytest.raises(ValueError, match="has changed"):
        task.examples[0].pictures[0].load()
