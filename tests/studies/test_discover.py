"""`discover` from end to end, on tiny models that were taught to answer."""

import json
import os
import shutil
import socket
import subprocess
import sys
from functools import reduce
from operator import add

import pandas
import pytest
import torch
from scipy.integrate import trapezoid

from tests.checkpoints import FAMILIES
from tests.plain import close, verdicts
from tests.studies.taught import COLORS, PLANTED_HEAD, QUESTIONS, taught, write_table
from vlmlens import HookedVLM, Task, pair_rows, score_task
from vlmlens.circuits import Circuit, faithfulness, rank_units
from vlmlens.studies import Discovery, discover
from vlmlens.tasks._counterfactuals import propose
from vlmlens.tasks._pairing import _pair


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def planted_folder(checkpoint, table, tmp_path_factory):
    return taught(checkpoint("qwen2_vl"), table, tmp_path_factory.mktemp("planted"), planted=True)


@pytest.fixture(scope="module")
def planted(planted_folder):
    return HookedVLM.from_pretrained(planted_folder)


@pytest.fixture(scope="module")
def out(planted, table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    discover(planted, task=table, out=folder)
    return folder


@pytest.fixture
def frame(table):
    rows = pandas.read_csv(table)
    return rows.assign(image=[str(table.parent / name) for name in rows["image"]])


def test_the_planted_circuit_is_found(out, tmp_path):
    result = Discovery.load(out / "discover")
    assert result.circuit("heads").units == [PLANTED_HEAD]
    assert set(map(str, result.ranking("edges").top(2).units)) == {"input → L1KV1 value", "L1H2 → logits"}
    assert len(result.circuit("edges")) <= 3
    result.circuit("edges").save(tmp_path / "circuit")
    assert Circuit.load(tmp_path / "circuit").frame().equals(result.circuit("edges").frame())

    headline = json.loads((out / "discover" / "results.json").read_text())["headline"]
    assert (headline["rows"], headline["rows_correct"], headline["top_heads"][0]) == (18, 18, list(PLANTED_HEAD))
    assert headline["circuit_sizes"]["neurons"] is None  # none were planted, though a few carry most of their little
    assert verdicts(result) == ["held", "cannot tell", "held", "held"] and result.about == "18 rows of task.csv"
    assert headline["blank_accuracy"] <= 1 / 3 + 1e-6
    for kind, curve in headline["faithfulness"].items():
        assert {len(curve[name]) for name in ("share", "circuit", "random")} == {10}
        assert curve["area"] == pytest.approx(trapezoid(curve["circuit"], curve["share"]) / 0.999, abs=1e-3)
        assert curve["distance"] >= abs(1 - curve["area"]) - 1e-4
        assert (curve["share"][0], curve["share"][-1], curve["circuit"][-1]) == (0.001, 1, 1)
        assert kind == "neurons" or curve["circuit"][6] > 0.9 > 0.4 > curve["random"][6]


def test_the_public_steps_give_the_studys_numbers(planted, table, out):
    result = Discovery.load(out / "discover")
    pairing = pair_rows(score_task(planted, table))
    assert set(pairing.ranking.groups).isdisjoint(pairing.held_out.groups)
    edges = rank_units(planted, pairing.ranking)["edges"].by_magnitude()
    close(edges.scores, result.ranking("edges").scores)
    curve = faithfulness(planted, edges, pairing.held_out, shares=[0.01, 0.5])
    close(curve.circuit.mean, result.interval("top edges").mean[[3, 8]])
    close(curve.random.mean, result.interval("random edges").mean[[3, 8]])


@pytest.mark.slow
def test_a_circuits_size_is_chosen_without_the_pairs_that_report_it(planted, table, out, monkeypatch):
    held_out = Discovery.load(out / "discover").pairs.held_out.numbers

    def curve(model, ranking, pairs, **options):
        is_reported = not set(held_out).isdisjoint(pairs.numbers)
        return faithfulness(model, (ranking - ranking.top(1)) | ranking if is_reported else ranking, pairs, **options)

    monkeypatch.setattr("vlmlens.studies._discover.faithfulness", curve)
    spoilt, whole = discover(planted, task=table), Discovery.load(out / "discover")
    assert spoilt.records["chosen_shares"] == whole.records["chosen_shares"] and verdicts(spoilt)[0] == "did not hold"


def test_a_unit_that_works_against_the_answer_is_part_of_the_circuit(planted):
    scores = torch.zeros(4, 4)
    scores[0, 0], scores[1, 1], scores[2, 2] = 1, -3, 5
    assert Circuit.of(planted, heads=scores).by_magnitude().top(3).units == [(2, 2), (1, 1), (0, 0)]


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_answers_give_no_circuit(planted, frame, seed):
    shuffled = frame.assign(answer=frame["answer"].sample(frac=1, random_state=seed).tolist())
    with pytest.raises(ValueError, match=r"(?s)(Too few rows|no circuit to find).*the model wrote '(red|green|blue)'"):
        discover(planted, task=shuffled)


def test_many_shuffled_rows_are_told_from_luck_and_not_by_their_number(planted, tmp_path):
    rows = pandas.read_csv(write_table(tmp_path, rows=72))
    rows["answer"] = rows["answer"].sample(frac=1, random_state=0).tolist()
    with pytest.raises(ValueError, match="no better than with the answers shuffled"):
        pair_rows(score_task(planted, Task.of(rows, folder=tmp_path)))


def test_answers_that_are_shuffled_within_each_question_are_luck_too(checkpoint, tmp_path):
    rows = pandas.read_csv(write_table(tmp_path, rows=48))
    is_second = rows["question"] == QUESTIONS[1]
    rows.loc[is_second, "answer"] = rows["answer"].map({"red": "cat", "green": "dog", "blue": "star"})
    task = Task.of(rows, folder=tmp_path)
    model = HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), task, tmp_path / "model", planted=True))
    assert score_task(model, task).shuffled_accuracies.mean() == pytest.approx(1 / 3, abs=0.02)


def test_the_words_before_an_answer_cannot_give_it_away(checkpoint, frame, tmp_path):
    wordy = frame.assign(answer=frame["answer"].map({"red": "one red", "green": "two green", "blue": "one blue"}))
    model = HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), wordy, tmp_path / "model", planted=True))
    score = score_task(model, frame)
    pairs = reduce(add, (_pair(score, each) for each in propose(score, most=9, seed=0).counterfactuals))
    assert len({reply.lead_in[-1] for reply in score.replies}) == 2
    assert pairs.base.tokens[:, -1].equal(pairs.source.tokens[:, -1])


def test_few_pictures_and_placeholders_are_refused(planted, frame):
    with pytest.raises(ValueError, match="2 different pictures"):
        discover(planted, task=pandas.concat([frame[:4]] * 5).assign(question=QUESTIONS[0]))
    frame.loc[[3, 17], "question"] = "<image> What?"
    with pytest.raises(ValueError, match="row 3, row 17"):
        discover(planted, task=frame)


def test_given_sources_are_used_and_every_dropped_row_has_its_reason(planted, frame):
    frame["source_image"] = [frame["image"][row ^ 1] for row in range(18)]
    frame["source_answer"] = [frame["answer"][row ^ 1] for row in range(18)]
    frame.loc[0, "answer"] = "blue"
    frame.loc[2, "source_image"] = frame["image"][2]
    frame.loc[4, "source_answer"] = "red"
    frame.loc[6, "source_answer"] = None
    pairing = pair_rows(score_task(planted, frame))
    assert pairing.rules == {"the table's source columns": 15}
    assert pairing.left_out == {
        "row 0": "the model does not give its answer",
        "row 2": "its source does not change the answer",
        "row 4": "the model does not give its source's answer",
    }
    pairs = pairing.ranking + pairing.held_out
    for row, tokens in zip(pairs.numbers, pairs.metric.tokens(pairs.base), strict=True):
        assert tokens.texts == [f" {frame['answer'][row]}", f" {list(COLORS)[(row ^ 1) % 3]}"]


def test_a_task_that_mostly_fails_shows_a_reply(planted, frame, out):
    unanswerable = frame.assign(answer="mauve")
    result = discover(planted, task=pandas.concat([frame, unanswerable, unanswerable]), pairs=3)
    (caution,) = [line for line in result.cautions if "Most rows are wrong" in line]
    assert "row 18: the answer is 'mauve', and the model wrote" in caution and "prefill" in caution
    assert not any("Most rows" in line for line in Discovery.load(out / "discover").cautions)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_every_family_with_pictures_of_many_sizes(checkpoint, family, tmp_path):
    table = write_table(tmp_path, rows=8, sizes=[(64, 64), (120, 48), (40, 90), (70, 50)])
    model = HookedVLM.from_pretrained(taught(checkpoint(family), table, tmp_path / "model"))
    result = discover(model, task=table, pairs=4, out=tmp_path / "out")
    assert result.headline["rows_correct"] == 8 and len(result.examples) >= 3
    assert [curve["circuit"][-1] for curve in result.headline["faithfulness"].values()] == [1] * (
        3 if model.cfg.d_mlp else 2
    )
    assert any("mixture of experts" in line for line in result.findings) == (not model.cfg.d_mlp)
    assert any("linear attention has no pattern" in line for line in result.findings) == family.startswith("qwen3_5")
    assert ("object.mean" in result.arrays) == (family != "idefics2")


@pytest.mark.slow
def test_a_task_in_text_is_compared_with_one_in_pictures(checkpoint, out, tmp_path):
    rows = [
        {"question": f"The {shape} is {color}. {QUESTIONS[0]}", "answer": color}
        for shape in ("star", "circle", "heart", "cross")
        for color in COLORS
    ]
    model = HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), rows, tmp_path / "model", planted=True))
    in_text = discover(model, task=rows)
    assert in_text.headline["blank_accuracy"] is None and not in_text.examples
    overlaps = in_text.ranking("heads").top(1).compare(Discovery.load(out / "discover").circuit("heads"))
    assert overlaps["last token"].jaccard == 1


@pytest.mark.slow
def test_it_resumes_in_any_memory_and_refuses_another_table(planted_folder, table, out, vlmlens, tmp_path):
    shutil.copytree(out, tmp_path / "results")
    trials = sorted((tmp_path / "results" / "discover" / "trials").rglob("*.safetensors"))
    lost = [path for path in trials if path.name.startswith(("patching-edges", "tracing", "answering"))]
    assert len(lost) >= 4
    for path in lost:
        path.unlink()
    kept = {path: path.stat().st_mtime_ns for path in trials if path.exists()}
    status, printed, _ = vlmlens(f"run discover --task {table} --model {planted_folder} --memory 1e5")
    assert status == 0 and "L1H2" in printed
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    resumed, whole = (Discovery.load(folder / "discover") for folder in (tmp_path / "results", out))
    torch.testing.assert_close(resumed.arrays, whole.arrays, atol=1e-3, rtol=1e-3, equal_nan=True)

    other = write_table(tmp_path / "other", rows=12)
    status, _, errors = vlmlens(f"run discover --task {other} --model {planted_folder}")
    assert status == 1 and "choose another --out" in errors


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(planted_folder, table, out, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = f"-m vlmlens run discover --task {table} --model {planted_folder} --out {tmp_path}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split(), *command.split()], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    shared, alone = (Discovery.load(folder / "discover") for folder in (tmp_path, out))
    torch.testing.assert_close(shared.arrays, alone.arrays, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_bad_table_is_named_before_the_model_is_loaded(vlmlens, tmp_path):
    (tmp_path / "task.csv").write_text("image,prompt,answer\nlost.png,Why?,yes\n")
    status, _, errors = vlmlens("run discover --task task.csv --columns question=prompt --model absent")
    assert status == 1 and "\n  line 2: there is no picture 'lost.png'" in errors


@pytest.mark.slow
def test_the_report_opens_with_the_circuit_and_users_text_stays_text(checkpoint, frame, tmp_path, browse):
    frame = frame[:9].assign(question="What <b>color</b> is <script>it</script>?")
    model = HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), frame, tmp_path / "model", planted=True))
    discover(model, task=frame, out=tmp_path)

    def check(page):
        assert "1 of the model's 16 heads are enough" in page.inner_text(".claim") and "9 rows of" in page.inner_text(
            ".about"
        )
        assert "L1H2" in page.inner_text("ul") and "L1KV1" in page.locator("#figure-4").text_content()
        assert page.locator("#figure-0").bounding_box()["y"] < page.get_by_text("What was done").bounding_box()["y"]
        assert "<b>color</b>" in page.inner_text(".examples figcaption")

    browse(tmp_path / "discover" / "report.html", check)
