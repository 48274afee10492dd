import pytest
import torch

from tests.composition.test_in_the_model import lead, table
from vlmlens import composition
from vlmlens.composition import _id_dimensions as id_dimensions
from vlmlens.composition._id_dimensions import Rows, context
from vlmlens.composition._studies import id_subspace


def kinds(part, rows):
    return {item[:2] for index in range(200) for item in context(0, part, index, rows).left.scene.items}


def test_the_other_colours_and_shapes_are_never_fitted_on():
    fitted = kinds("fit", Rows.PAIRS)
    for rows, feature in ((Rows.COLOURS, 0), (Rows.SHAPES, 1)):
        assert not {kind[feature] for kind in fitted} & {kind[feature] for kind in kinds("test", rows)}


def test_a_learned_swap_on_other_colours_is_what_torch_hooks_give(model, plain, monkeypatch):
    learned = []
    learn = id_dimensions.learn_subspace
    monkeypatch.setattr(id_subspace, "WORLDS", 1)
    monkeypatch.setattr(id_dimensions, "STEPS", 5)
    monkeypatch.setattr(id_subspace, "spread_layers", lambda lab, shares: [2])
    monkeypatch.setattr(id_dimensions, "learn_subspace", lambda *a, **k: learned.append(learn(*a, **k)) or learned[-1])
    found = table(composition.id_subspace(model, trials=4), "Learned subspaces: logits moved")["other colours"]
    assert [len(subspace.basis) for subspace in learned] == [1, 2, 4, 8, 8]

    projection = learned[1].basis.T @ learned[1].basis
    shifts = []
    for trials in (context(0, "test", index, Rows.COLOURS) for index in range(4)):
        encodings = [plain.encode([trial.scene.draw()], prefill=trial.stem) for trial in trials]
        phrase = slice(-1 - len(plain.processor.tokenizer.encode(f" {trials.left.named[0].name} and")), -1)
        for ours, mirrored in (encodings, encodings[::-1]):
            source = plain.record(mirrored, "resid_pre")[2][:, phrase]

            def swap(x, source=source, phrase=phrase):
                x[:, phrase] += (source - x[:, phrase]) @ projection

            shifts.append(lead(plain, plain.logits(ours, ("resid_pre", 2, swap)) - plain.logits(ours), trials.left))
    assert found["rank 2"] == pytest.approx(float(torch.stack(shifts).mean()), abs=1e-4)
