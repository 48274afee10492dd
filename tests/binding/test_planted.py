"""Each study's arithmetic, on a stand-in whose answer is known."""

import math
from dataclasses import replace

import pytest

from tests.binding.data import write_coco
from tests.binding.planted import (
    SELECTION,
    Planted,
    PlantedAbsolute,
    PlantedDefault,
    PlantedFragile,
    PlantedJointly,
    PlantedListing,
    PlantedShapeErrors,
    PlantedUnable,
)
from tests.plain import verdicts
from vlmlens import binding
from vlmlens._stimuli.description import grid_trial
from vlmlens._stimuli.judges import first_object, read_count
from vlmlens._stimuli.layouts import distinct
from vlmlens._stimuli.rates import gain
from vlmlens.binding._studies.entropy import Error, error_kind
from vlmlens.binding._studies.transfer import relation


@pytest.fixture
def plant(model, monkeypatch):
    monkeypatch.setattr(model.processor.image_processor, "size", {"shortest_edge": 32**2, "longest_edge": 128**2})
    return lambda kind: kind(model, monkeypatch)


@pytest.fixture
def lab(plant):
    return plant(Planted)


def rates(result, table, outcome):
    return {row["condition"]: row[outcome]["mean"] for row in result.tables[table]}


def test_rsa_and_pca_find_the_planted_layers(lab):
    found = binding.rsa(lab, grid=2, trials=32)
    assert (found.headline["position_peak_layer"], found.headline["feature_peak_layer"]) == (1, 3)
    assert verdicts(found)[:3] == ["held"] * 3
    assert found.headline["position_r"] > 0.9 and 0 < found.headline["position_r_by_chance"] < 0.3
    assert found.arrays["2×2, delimiters, position.mean"].nan_to_num().argmax() == 2
    assert found.arrays["2×2, last token, position, by head"].nan_to_num().argmax() == 2 * 4 + 1
    assert rates(found, "Accuracy", "colour and shape") == {"2×2: no intervention": 1, "2×2: blank image": 0}
    headline = binding.pca(lab, trials=36).headline
    assert (headline["position_layer"], headline["position_separation"], headline["object_layer"]) == (1, 1, 3)


def test_a_relative_code_is_called_relative(lab):
    found = binding.relative(lab, circuit=lab.circuit(), id_heads=[SELECTION], trials=32)
    assert (found.headline["relative_rate"], found.headline["absolute_rate"]) == (1, 0)
    assert found.headline["planted_relative_rate"] == found.headline["planted_absolute_rate"] == 1
    assert found.arrays["relative position.mean"][1] > 0.95 > 0.6 > found.arrays["absolute position.mean"][1]
    assert found.headline["relative_minus_absolute_interval"][0] > 0


def test_an_absolute_code_is_called_absolute(plant):
    lab = plant(PlantedAbsolute)
    headline = binding.relative(lab, circuit=lab.circuit(), id_heads=[SELECTION], trials=32).headline
    assert (headline["relative_rate"], headline["absolute_rate"]) == (0, 1) and headline["relative_minus_absolute"] < 0


@pytest.mark.slow
def test_heads_that_work_only_together_are_found(plant):
    lab = plant(PlantedJointly)
    found = binding.id_patch(lab, circuit=lab.circuit(), trials=16)
    assert sorted(found.headline["heads"]) == [[1, 3], [2, 1]]
    assert (found.headline["colour_rate"], found.headline["colour_rate_singly"], found.headline["shape_rate"]) == (
        1,
        0,
        1,
    )
    assert rates(found, "Before the colour", "expected colour")["random heads"] == 0
    assert all(sum(cell["mean"] for cell in list(row.values())[1:]) == 1 for row in found.tables["Before the colour"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Planted, PlantedFragile])
def test_a_patch_that_only_does_harm_is_not_taken_for_an_id(plant, kind):
    lab = plant(kind)
    found = binding.id_patch(lab, circuit=lab.circuit(), trials=48)
    assert found.headline["colour_rate"] >= 0.5
    assert [verdict == "held" for verdict in verdicts(found)[:2]] == [kind is Planted] * 2


@pytest.mark.parametrize(("kind", "lean"), [(PlantedDefault, 1), (Planted, 0)])
def test_a_default_side_is_measured(plant, kind, lean):
    found = binding.default_side(plant(kind), trials=4)
    assert found.headline["erased_gap"] == pytest.approx(lean, abs=1e-4)
    if lean:
        assert (found.headline["default_lead"], found.headline["right_when_absent"]) == (1, 1)
        erased = next(row for row in found.tables["The named colour leads"] if row["edit"] == "ID erased")
        assert (erased["named left"]["mean"], erased["named right"]["mean"]) == (0, 1)


def test_steerings_controls_are_split_by_side(plant):
    lab = plant(PlantedDefault)
    table = binding.steer(lab, circuit=lab.circuit(), k=[1], trials=4).tables[
        "Steered colour, by the named object's side"
    ]
    by_side = {row["condition"]: (row["left"]["mean"], row["right"]["mean"]) for row in table}
    assert by_side["ID retrieval, paper's tokens: halfway, to no ID"] == (0, 1)
    assert by_side["ID retrieval, paper's tokens: intervention"] == (1, 1)
    assert by_side["ID retrieval, paper's tokens: random heads"] == (0, 0)


def test_steering_works_in_the_planted_heads_only(lab):
    steered = rates(binding.steer(lab, circuit=lab.circuit(), trials=4), "Held-out trials", "steered colour and name")
    assert {rate for name, rate in steered.items() if name.endswith((": intervention", "2 pictures"))} == {1}
    assert (
        steered["no intervention"]
        == steered["blank image"]
        == steered["Feature retrieval, paper's tokens: random heads"]
        == 0
    )


def test_the_key_swap(lab):
    found = binding.keys(lab, circuit=lab.circuit(), trials=24)
    swapped = rates(found, "Held-out trials", "swapped colour")
    assert (found.headline["swap_rate"], found.headline["swap_rate_trials"]) == (1, 24)
    assert swapped["no intervention"] == swapped["random other layers"] == 0
    assert verdicts(found) == ["held", "held"] and not found.cautions


def test_the_key_swap_in_other_layers_is_a_null(lab):
    elsewhere = replace(
        lab.circuit(), arrays={stage: scores.roll(1, 1) for stage, scores in lab.circuit().arrays.items()}
    )
    found = binding.keys(lab, circuit=elsewhere, k=1, trials=16)
    assert (
        found.headline["swap_rate"] == 0 and "held" not in verdicts(found) and "The top 1 feature" in found.findings[0]
    )


@pytest.mark.parametrize("study", [binding.keys, binding.rsa, binding.pca, binding.entropy])
def test_a_model_that_cannot_do_the_task_gets_no_verdict(plant, study):
    lab = plant(PlantedUnable)
    options = {binding.keys: {"circuit": lab.circuit()}, binding.pca: {}}.get(study, {"grid": 2})
    found = study(lab, trials=8, **options)
    assert set(verdicts(found)) == {"cannot tell"} and "cannot do this task" in found.cautions[0]


@pytest.mark.slow
def test_transferred_ids_mend_every_answer(lab):
    found = binding.transfer(lab, circuit=lab.circuit(), id_heads=[SELECTION], trials=32)
    assert [found.headline[name] for name in ("accuracy", "accuracy_with_ids", "gain")] == [0, 1, 1]
    correct = rates(found, "Held-out questions", "correct")
    assert found.headline["centred_gain"] == 1
    assert {rate for name, rate in correct.items() if name.endswith("another object's ID")} == {0}
    assert correct["our heads, mean ID removed: random heads"] == 0 and verdicts(found) == ["held"] * 3
    for question in (relation(0, n, side) for n in range(32) for side in (2, 3)):
        reference = next(item for item in question.scene.items if item.name in question.text)
        step = tuple(a - b for a, b in zip(question.scene.items[question.target].centre, reference.centre, strict=True))
        assert {(0, -112): "above", (0, 112): "below", (-112, 0): "left of", (112, 0): "right of"}[
            step
        ] in question.text
        assert (
            question.rival != question.target
            and math.dist(question.scene.items[question.rival].centre, reference.centre) == 112
        )


@pytest.mark.slow
def test_entropy_errors_and_their_repair(lab):
    found = binding.entropy(lab, grid=2, trials=16)
    assert (found.headline["accuracy_2x2_high"], found.headline["accuracy_2x2_low"]) == (1, 0.25)
    assert rates(found, "Errors, as shares of all trials", Error.REPEATS) == {
        "2×2, high entropy": 0,
        "2×2, low entropy": 0.75,
    }
    headline = binding.repair(lab, circuit=lab.circuit(), id_heads=[SELECTION], trials=16).headline
    assert [headline[name] for name in ("high_entropy", "low_entropy", "repaired", "improvement")] == [1, 0.25, 1, 0.75]
    assert headline["planted_change"] == -0.25 and headline["our_improvement"] > 0
    by_word = found.tables["Errors, by word"][1]
    assert (by_word["wrong colour"]["mean"], by_word["right colour, wrong shape"]["mean"]) == (0.5, 0.25)


@pytest.mark.slow
def test_errors_of_shape_are_mended_where_they_are(plant):
    lab = plant(PlantedShapeErrors)
    found = binding.repair(lab, circuit=lab.circuit(), id_heads=[SELECTION], k=[1], trials=16)
    right = rates(found, "Held-out low-entropy trials", "colour and shape")
    replaced = [right[f"our patch, replacing: {each}"] for each in ("the last prompt token only", "intervention")]
    assert [right["no intervention"], right["the paper's patch: intervention"], *replaced] == [0.5, 0.5, 0.5, 1]
    assert found.headline["improvement"] == 0 < found.headline["our_improvement"]


@pytest.mark.slow
def test_repair_moves_to_the_larger_grid(lab):
    headline = binding.repair(lab, circuit=lab.circuit(), id_heads=[SELECTION], grid=3, k=[1], trials=9).headline
    assert headline["low_entropy"] == pytest.approx(1 / 9) and headline["improvement"] > 0.3


def test_counting_needs_the_top_heads(lab):
    found = binding.counting(lab, circuit=lab.circuit(), trials=6)
    correct = rates(found, "Counting", "correct")
    assert verdicts(found) == ["held", "held"] and found.records["counts"] == [2, 3, 4] * 2
    assert correct["no intervention"] == correct["K = 3: bottom heads"] == correct["K = 3: random heads"] == 1
    assert correct["K = 3: top heads"] == correct["blank image"] == 0


def test_photographs_are_dropped_counted_and_repeated(model, monkeypatch, tmp_path):
    lab = PlantedListing(model, monkeypatch)
    found = binding.coco(lab, coco=write_coco(tmp_path), circuit=lab.circuit(), id_heads=[SELECTION])
    assert found.headline["repeat_rate"] == found.headline["planted_repeat_rate"] == 1
    assert rates(found, "All splits", "repeats the first object")["our patch: the same heads set to their mean"] == 0
    assert found.headline["dropped"] == {"no first object": 1, "the same object twice": 1}
    assert (found.headline["repeat_rate_k2"], found.headline["repeat_rate_k2_trials"]) == (1, 9)
    assert rates(found, "All splits", "repeats the first object")["the paper's patch, K = 2: random heads"] == 0


def test_what_the_model_writes_is_read():
    trial = next(t for n in range(16) if (t := grid_trial(distinct(4), 2, 0, n)).answer.name == "red circle")
    kinds = [
        error_kind(text, trial)
        for text in (" Red circle on a blue square", " blue square", " red star", " pink heart", " red, and a circle")
    ]
    assert kinds == [None, *Error]
    assert [read_count(text) for text in ("1. a 2. b\n**Answer:** 2.", "Answer: four", "5.", "1. red")] == [
        2,
        4,
        5,
        None,
    ]
    assert [first_object(text) for text in (" white sink, 2. a", " man riding a horse", " 3")] == [
        "white sink",
        "man",
        None,
    ]


@pytest.mark.parametrize("after", ["10111111", "01111111"], ids=["unchanged", "changes cancel"])
def test_no_change_in_any_picture_is_not_certainty(after):
    trials = [grid_trial(distinct(4), 2, 0, 4 * (n // 2)) for n in range(8)]
    found = gain(after, "10111111", trials, lambda text, trial: text == "1")
    unseen = 1 - 0.05 ** (1 / 4)  # the share of pictures that could change, though none of four did
    assert [float(x) for x in (found.low, found.mean, found.high)] == pytest.approx([-unseen, 0, unseen], abs=1e-3)
