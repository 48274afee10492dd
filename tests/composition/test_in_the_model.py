"""The studies' in-model figures, against planted states and against plain transformers with torch hooks."""

import sys

import pytest
import torch
from torch.nn.functional import normalize

from tests.composition.planted import D, PlantedStates, vector
from tests.plain import close, verdicts
from vlmlens import Activations, composition
from vlmlens._model.identity import ModelIdentity
from vlmlens._stimuli.pictures import pair_source
from vlmlens.composition._bound_terms import Binding, Terms
from vlmlens.composition._conjunctions import factors_of, halves_of, pictures_of, trials_of
from vlmlens.composition._sampling import orthogonal, seeded, unit_vectors
from vlmlens.composition._studies import differences, id_subspace, multiplicity
from vlmlens.composition.detectors import design, held_out_r2
from vlmlens.tasks import Treatment

ACROSS, DOWN, OTHER = unit_vectors(seeded(2), 3, D)


def table(result, title="In the model"):
    return {
        next(iter(row.values())): {k: v["mean"] for k, v in row.items() if isinstance(v, dict)}
        for row in result.tables[title]
    }


def linear_place(item):
    return item.box[0] / 112 * ACROSS + item.box[1] / 112 * DOWN


def random_place(item):
    return unit_vectors(seeded(int(1000 * item.box[0] + item.box[1])), D)


def features(item):
    return vector(item.color) + vector(item.shape)


@pytest.mark.parametrize(("place", "has_geometry"), [(linear_place, True), (random_place, False)])
@pytest.mark.slow
def test_differences_tell_a_geometry_from_random_cells(model, monkeypatch, place, has_geometry):
    monkeypatch.setattr(differences, "SCRAMBLES", 2)
    monkeypatch.setattr(differences, "spread_layers", lambda lab, shares: [1])
    monkeypatch.setattr(differences, "_PAIRS", 40)
    lab = PlantedStates(model, monkeypatch, composition.differences, lambda item: 2 * features(item) + place(item))
    found = table(composition.differences(lab, trials=32))
    real = found["layer 1, the model's tokens"]
    assert min(real.values()) > 0.9 if has_geometry else max(real.values()) < 0.5
    assert max(found["layer 1, cells scrambled"].values()) < 0.6
    assert min(found["layer 1, made linear"].values()) > 0.9


@pytest.mark.parametrize(
    ("code", "best"),
    [
        (lambda item: features(item) + random_place(item), "sum"),
        (lambda item: features(item) * random_place(item).sign(), "slots"),
        (lambda item: vector(item.color) * vector(item.shape).sign() + random_place(item), "colour⊗shape"),
    ],
)
@pytest.mark.slow
def test_mechanism_names_the_planted_code(model, monkeypatch, code, best):
    found = composition.mechanism(PlantedStates(model, monkeypatch, composition.mechanism, code), trials=128)
    assert set(found.headline["best_model"]["object's tokens"]) == {best}
    scores = table(found)
    assert scores["object's tokens, layer 1"][best] > 0.9 and scores["last token, layer 1"][best] < 0
    assert verdicts(found)[1] == ("did not hold" if best == "sum" else "held") and not found.cautions


@pytest.mark.parametrize("study", [composition.mechanism, composition.vector_symbolic])
@pytest.mark.slow
def test_a_small_product_is_found_though_the_sum_scores_best(model, monkeypatch, study):
    def code(item):
        return features(item) + random_place(item) + 0.03 * vector(item.color) * vector(item.shape).sign()

    found = study(PlantedStates(model, monkeypatch, study, code), trials=128)
    if study is composition.mechanism:
        assert set(found.headline["best_model"]["object's tokens"]) == {"sum"} and verdicts(found)[:2] == ["held"] * 2
    else:
        assert table(found)["layer 2"]["tensor"] < 0 and verdicts(found)[0] == "held"


def test_a_model_that_cannot_do_the_task_gets_no_verdict(model, monkeypatch):
    lab = PlantedStates(model, monkeypatch, composition.mechanism, features)
    lab.answers = lambda inputs, *edits, **options: {Treatment.NONE: ["white"] * len(inputs)}
    found = composition.mechanism(lab, trials=128)
    assert verdicts(found)[:2] == ["cannot tell"] * 2 and "cannot do this task" in found.cautions[0]


def test_a_fit_gains_nothing_from_a_held_out_trials_picture():
    factors = factors_of(0, 128)
    pictures = pictures_of(factors)
    assert len(pictures.unique()) == 32
    values, columns = unit_vectors(seeded(0), 32, D)[pictures], design(pictures[:, None], [[0]])
    assert (
        held_out_r2(values, columns, factors).mean
        > 0.9
        > 0.05
        > held_out_r2(values, columns, factors, pictures=pictures).mean
    )


@pytest.mark.parametrize(("in_phrases", "cosine"), [(ACROSS, 1), (OTHER, float(OTHER @ ACROSS))])
@pytest.mark.slow
def test_id_subspace_tells_one_direction_from_two(model, monkeypatch, in_phrases, cosine):
    def side(item):
        return 1 if item.box[0] > 256 else -1

    def of_text(scene, text):
        return in_phrases * side(next(item for item in scene.items if item.name in text))

    bases = []
    swap = id_subspace.swap_subspace
    monkeypatch.setattr(id_subspace, "swap_subspace", lambda *given: bases.append(given[2]) or swap(*given))
    lab = PlantedStates(model, monkeypatch, composition.id_subspace, lambda x: features(x) + side(x) * ACROSS, of_text)
    found = table(composition.id_subspace(lab, trials=8, learn=False))["layer 2"]
    assert found["matched"] == 1
    assert (found["matched, fitted on shuffled partners"] < 0.8) == (cosine < 1)  # one direction matches under any map
    assert found["cosine of the two side directions"] == pytest.approx(cosine, abs=0.05)
    assert (bases[0] @ in_phrases).abs().min() > 0.98


def test_the_id_swap_is_what_torch_hooks_give(model, plain, monkeypatch):
    monkeypatch.setattr(id_subspace, "WORLDS", 1)
    found = composition.id_subspace(model, trials=4, learn=False)
    shifts = []
    for context in (id_subspace.context(0, "test", index) for index in range(4)):
        encodings = [plain.encode([trial.scene.draw()], prefill=trial.stem) for trial in context]
        phrase = slice(-1 - len(plain.processor.tokenizer.encode(f" {context.left.named[0].name} and")), -1)
        for ours, mirrored in (encodings, encodings[::-1]):
            source = plain.record(mirrored, "resid_pre")[2][:, phrase]
            change = plain.logits(
                ours, ("resid_pre", 2, lambda x, s=source, p=phrase: x[:, p].copy_(s))
            ) - plain.logits(ours)
            shifts.append(lead(plain, change, context.left))
    close(torch.tensor(table(found)["layer 2"]["swap everything"]), torch.stack(shifts).mean())


def lead(plain, logits, trial):
    """Of the named colour's first token over the missing one's."""
    named, missing = (plain.processor.tokenizer.encode(f" {x.color}")[0] for x in (trial.named[0], trial.answer))
    return logits[0, -1, named] - logits[0, -1, missing]


def test_steering_by_the_mean_difference_is_what_torch_hooks_give(model, plain, monkeypatch):
    monkeypatch.setattr(sys.modules[composition.predict_control.__module__], "WORLDS", 1)
    found = table(composition.predict_control(model, trials=8))["layer 2, mean difference"]
    fit, tests = (pair_source(None, None, 0).trials(part, 8) for part in ("fit", "test"))

    def state(trial):
        return plain.record(plain.encode([trial.scene.draw()], prefill=trial.stem), "resid_pre")[2][0, -1]

    rightward = sum(state(trial) * (2 * trial.target - 1) for trial in fit) / 4
    shifts = []
    for trial in tests:
        encoding, push = plain.encode([trial.scene.draw()], prefill=trial.stem), rightward * (1 - 2 * trial.target)
        change = plain.logits(encoding, ("resid_pre", 2, lambda x, push=push: x[0, -1].add_(push))) - plain.logits(
            encoding
        )
        shifts.append(lead(plain, change, trial))
    close(torch.tensor(found["steering effect"]), torch.stack(shifts).mean())
    middle = sum(map(state, fit)) / 8
    assert found["accuracy"] == sum(((state(x) - middle) @ rightward > 0) == x.target for x in tests) / 8


def test_a_planted_xor_is_found_and_unbound(model, monkeypatch):
    def bound(item):
        return vector(item.color).sign() * random_place(item).sign() / D**0.5

    study = composition.vector_symbolic
    removed = []
    add = sys.modules[study.__module__].add
    monkeypatch.setattr(f"{study.__module__}.add", lambda site, change: removed.append(-change) or add(site, change))
    found = study(PlantedStates(model, monkeypatch, study, lambda item: features(item) + bound(item)), trials=128)
    scores = table(found)["layer 1"]
    assert scores["XOR"] > 0.9 and scores["XOR, less the same in a random basis"] > 0.15
    assert scores["convolution"] < 0.8 and abs(scores["convolution, less the same in a random basis"]) < 0.1

    factors = factors_of(0, 128)
    objects = torch.stack([bound(trial.answer) for trial in trials_of(factors, 0)])
    expected = Terms.of(objects, factors).bound(factors[halves_of(factors) == 1], Binding.TENSOR)[[0, 5, 10, 15]]
    assert (normalize(removed[0]) * normalize(expected)).sum(1).min() > 0.95

    planted = table(found, "Synthetic")
    for binding in ("XOR", "convolution"):
        leads = {code: scores[f"{binding}, less the same in a random basis"] for code, scores in planted.items()}
        assert leads.pop(binding) > 0.08 > max(leads.values())
    assert all(
        x["low"] <= x["mean"] <= x["high"]
        for row in found.tables["Synthetic"]
        for x in list(row.values())[1:]
        if x["low"]
    )
    assert planted["tensor"]["tensor"] > 0.5 > 0 > planted["null"]["tensor"]
    assert planted["sum with leaks between places"]["tensor"] < 0


@pytest.mark.parametrize("binds", [True, False])
@pytest.mark.slow
def test_behaviour_tells_binding_from_a_bag_of_features(model, monkeypatch, binds):
    def of_text(scene, text):
        return sum(features(item) * (random_place(item).sign() if binds else 1) for item in scene.items)

    lab = PlantedStates(model, monkeypatch, composition.behaviour, features, of_text)

    def says(row):
        items = lab.scenes[row.pictures[0].key].items
        asked = [
            item
            for item in items
            if f"the {item.shape}" in row.text or ("there is" in row.text and item.name not in row.text)
        ]
        if not asked or asked[0].name == "red circle":
            return "white"
        return f"{asked[0].color if binds else min(item.color for item in items)} {asked[0].shape}"

    lab.answers = lambda inputs, *edits, **options: {Treatment.NONE: list(map(says, inputs.rows))}
    found = composition.behaviour(lab, unseen=["red circle"], trials=32)
    states = table(found, "States")["layer 2"]
    assert states["features bound to places"] > 0.9 and (states["bag of features"] < 0.6) == binds
    lead = next(row for row in found.tables["States"] if row["where"] == "layer 2")[
        "difference predicted, less shuffled"
    ]
    assert (lead["low"] > 0.5) if binds else (lead["low"] < 0 < lead["high"] < 0.1)
    assert found.headline["unfamiliar_accuracy"] == 0 < found.headline["unfamiliar_accuracy_trials"]
    if binds:
        assert found.headline["familiar_accuracy"] == 1 and verdicts(found)[:2] == ["held", "held"]
        assert found.headline["exchange_accuracy"] == 1 - found.headline["unfamiliar_accuracy_trials"] / 32
    else:
        assert found.headline["exchange_accuracy"] == 0


@pytest.mark.parametrize("is_echo", [True, False])
@pytest.mark.slow
def test_multiplicity_pairs_echoes_and_not_strangers(model, monkeypatch, is_echo):
    monkeypatch.setattr(multiplicity, "WORDS", 40)
    monkeypatch.setattr(multiplicity, "STEPS", 40)
    monkeypatch.setattr(multiplicity, "spread_layers", lambda lab, shares: [1])
    rng = seeded(0)
    current = unit_vectors(rng, model.cfg.d_vocab, 24) @ orthogonal(rng, D)[:24]
    previous = (current if is_echo else current.roll(1, 0)) @ orthogonal(rng, D)

    def collect(model, inputs, site):
        ids = inputs.tokens[:, -multiplicity.LENGTH :]
        states = current[ids[:, 1:]] + previous[ids[:, :-1]] + 0.1 * unit_vectors(rng, len(ids), ids.shape[1] - 1, D)
        return Activations(states[:, None], "resid_pre", (1,), None, identity=ModelIdentity.of(model))

    monkeypatch.setattr(multiplicity, "collect", collect)
    found = table(composition.multiplicity(model, trials=64))
    real = found["layer 1, the model's states"]
    assert real["words with two atoms"] > 0.8 and (real["twin found by the map"] > 0.8) == is_echo
    assert max(real["twin found with no map"], real["twin found, map of shuffled pairs"]) < 0.5
    assert found["layer 1, planted echo"]["twin found by the map"] > 0.8
    assert found["layer 1, planted unrelated twins"]["twin found by the map"] < 0.5


def test_a_code_that_is_5_percent_bound_is_told_from_a_bag():
    found = composition.behaviour()
    leads = {code: scores["difference predicted, less shuffled"] for code, scores in table(found, "Synthetic").items()}
    assert abs(leads["bag of features"]) < 0.03 and leads["a bag, with 5% bound"] > 0.1 and verdicts(found) == ["held"]
