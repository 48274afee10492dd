"""Sweeps, lenses, attributions and circuits come back whole."""

from dataclasses import fields
from enum import Enum
from pathlib import Path

import pytest
import torch

from tests.plain import STEM, TEXT, picture
from vlmlens import (
    DirectEffects,
    Lens,
    Site,
    Sweep,
    ablate,
    at,
    attribution_sweep,
    edit_grid,
    logit_attribution,
    logit_diff,
    logit_lens,
    plots,
)
from vlmlens.circuits import Circuit
from vlmlens.studies import Discovery

FORMAT_2 = Path(__file__).parent / "format_2"
LEAD = logit_diff("purple", "pink")


@pytest.fixture
def inputs(model):
    return model.prepare([TEXT, "Hi"], [[picture(0)], [picture(1), picture(2, (30, 80))]], prefill=STEM)


def same(first, second):
    for field in fields(first):
        ours, theirs = getattr(first, field.name), getattr(second, field.name)
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)
        elif isinstance(ours, Sweep):
            same(ours, theirs)
        elif field.name != "inputs":
            assert repr(ours) == repr(theirs)


def test_an_estimate_keeps_its_labels_and_exact_scores(model, inputs, tmp_path):
    source = model.prepare(TEXT, picture(3), prefill=STEM)
    regions = {"最後": at.last, "مربع": at.text("red square")}
    sweep = attribution_sweep(model, inputs, source, "z", metric=LEAD, where=regions, rescore=3)
    sweep.save(tmp_path / "sweep")
    loaded = Sweep.load(tmp_path / "sweep")
    same(loaded, sweep)
    assert loaded.exact.top(3) == sweep.exact.top(3) and loaded.scored == sweep.scored


def test_a_grids_labels_keep_their_types_or_are_refused(model, inputs, tmp_path):
    edit = ablate(Site("z", layers=1))
    labels = [1, "1", 0.1, None, False, ("a", (2, 3)), float("inf")]
    sweep = edit_grid(model, inputs, dict.fromkeys(labels, edit), metric=LEAD)
    sweep.save(tmp_path / "sweep")
    with pytest.raises(ValueError, match="cannot be saved"):
        edit_grid(model, inputs, {Enum("Kind", "A").A: edit}, metric=LEAD).save(tmp_path / "sweep")
    same(Sweep.load(tmp_path / "sweep"), sweep)


def test_a_lens_is_read_and_drawn_with_no_model(model, inputs, tmp_path):
    lens = logit_lens(model, model.encode(inputs), where=at.image() | at.last)
    lens.save(tmp_path / "lens")
    loaded = Lens.load(tmp_path / "lens")
    same(loaded, lens)
    assert loaded.words(row=1) == lens.words(row=1)
    assert plots.lens_overlay(loaded, row=1, image=1).to_json() == plots.lens_overlay(lens, row=1, image=1).to_json()
    assert model(loaded.inputs).equal(model(inputs))


def test_direct_effects_and_a_damaged_file(model, inputs, tmp_path):
    effects = logit_attribution(model, inputs, "red", minus="blue")
    path = tmp_path / "effects"
    effects.save(path)
    same(DirectEffects.load(path), effects)
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(ValueError, match="effects is damaged"):
        DirectEffects.load(path)


def test_files_of_format_2_open():
    sweep = Sweep.load(FORMAT_2 / "sweep.safetensors")
    assert sweep.axes["region"] == ["最後"] and sweep.estimate and sweep.exact.scores.shape == (1, 2)
    assert Lens.load(FORMAT_2 / "lens.safetensors").inputs.pictures[0].image.tobytes() == picture(0, (28, 28)).tobytes()
    effects = DirectEffects.load(FORMAT_2 / "direct_effects.safetensors")
    total = effects.heads.sum() + effects.mlps.sum() + effects.embedding + effects.biases
    torch.testing.assert_close(total, effects.logit)
    assert Circuit.load(FORMAT_2 / "heads.safetensors").units == [(1, 2)]
    assert Discovery.load(FORMAT_2 / "discover").circuit("heads").units == [(1, 2)]
