"""Every study gives the CPU's results on the simulated devices, although it takes its trials in larger groups there.

Each study runs in one placement. Set VLMLENS_EVERY_PLACEMENT=1 to run each in all five.
"""

import os
from functools import cache
from itertools import cycle, product

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests.accelerator.placements import Placement, placed
from tests.binding.data import write_coco
from tests.studies.taught import PLANTED_HEAD, taught, write_table
from vlmlens import HookedVLM, binding, studies
from vlmlens.binding._studies import counting
from vlmlens.composition import _geometry as geometry, _id_dimensions as id_dimensions, _replicates as replicates
from vlmlens.composition._studies import differences, multiplicity
from vlmlens.runs._study import studies_of
from vlmlens.studies import discover

STUDIES = {
    name: study
    for name, study in (studies_of("binding") | studies_of("composition")).items()
    if "model" in study.parameters
}
EVERY_PLACEMENT = bool(os.environ.get("VLMLENS_EVERY_PLACEMENT"))
if EVERY_PLACEMENT:
    CASES = list(product(STUDIES, Placement))
else:
    CASES = list(zip(STUDIES, cycle(sorted(set(Placement) - {Placement.BFLOAT16})), strict=False))
    CASES += [("circuit", Placement.BFLOAT16)]
TRIALS = 10  # more than one chunk of the stages with random controls


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    """The synthetic worlds never see the device, and a random model never stops counting."""
    for study in studies_of("composition").values():
        monkeypatch.setitem(study.function.__globals__, "WORLDS", 1)
        monkeypatch.setitem(study.function.__globals__, "replicated", one_world)
    monkeypatch.setattr(counting, "MAX_TOKENS", 4)
    monkeypatch.setattr(differences, "SCRAMBLES", 1)
    monkeypatch.setattr(geometry, "geometry_scores", probed_once)
    monkeypatch.setattr(id_dimensions, "STEPS", 1)
    monkeypatch.setattr(multiplicity, "STEPS", 2)
    monkeypatch.setattr(multiplicity, "WORDS", 24)


_worlds = {}
_probed = []
_geometry_scores = geometry.geometry_scores


def probed_once(tokens, seed):
    """Training a probe enlarges its input's last bits. So the inputs are compared, and equal ones share a probe."""
    for known, scores in _probed:
        if tokens.shape == known.shape and torch.allclose(tokens, known, atol=1e-4, rtol=0):
            return scores
    _probed.append((tokens, _geometry_scores(tokens, seed)))
    return _probed[-1][1]


def one_world(run, stage, count, experiment, **options):
    if experiment not in _worlds:
        _worlds[experiment] = replicates.replicated(run, stage, count, experiment, **options)
    return _worlds[experiment]


@cache
def circuit_of(folder):
    return binding.circuit(HookedVLM.from_pretrained(folder), trials=2)


def run(name, model, folder, data):
    study = STUDIES[name]
    arguments = {
        "circuit": circuit_of(folder),
        "id_heads": [(1, 0), (2, 3)],
        "grid": 2,
        "coco": data if name == "coco" else None,
    }
    taken = {key: value for key, value in arguments.items() if key in study.parameters}
    return study.function(model, trials=TRIALS, **taken)


@cache
def on_the_cpu(name, folder, dtype, data):
    return run(name, HookedVLM.from_pretrained(folder, dtype=dtype), folder, data)


@pytest.mark.parametrize(("name", "placement"), CASES)
def test_a_study(checkpoint, data, name, placement):
    folder = checkpoint("qwen2_vl")
    expected = on_the_cpu(name, folder, placement.dtype, data)
    with placed(folder, placement) as model:
        found = run(name, model, folder, data)
    assert found.arrays.keys() == expected.arrays.keys() and found.headline.keys() == expected.headline.keys()
    if placement is Placement.BFLOAT16:  # rounding changes a random model's words, and so all that follows from them
        for stage, exact in on_the_cpu(name, folder, torch.float32, data).arrays.items() if name == "circuit" else ():
            assert (found.arrays[stage] - exact).norm() < 2 * (expected.arrays[stage] - exact).norm()
        return
    tolerance = 2e-3
    for key, values in expected.arrays.items():
        torch.testing.assert_close(
            found.arrays[key],
            values,
            atol=tolerance,
            rtol=1e-3,
            equal_nan=True,
            msg=lambda text, key=key: f"{key}: {text}",
        )
    ours, layout = tree_flatten([found.headline, found.tables, found.records])
    theirs, expected_layout = tree_flatten([expected.headline, expected.tables, expected.records])
    assert layout == expected_layout
    for first, second in zip(ours, theirs, strict=True):
        assert first == (pytest.approx(second, abs=tolerance) if isinstance(first, float) else second)


@pytest.mark.parametrize("name", ["saliency", "hallucination", "lenses"])
def test_a_study_of_photographs(checkpoint, name, tmp_path, monkeypatch):
    study = getattr(studies, name)
    monkeypatch.setitem(studies.lenses.__globals__, "STEPS", 1)
    monkeypatch.setitem(studies.lenses.__globals__, "CAPTION_TOKENS", 3)
    coco = write_coco(tmp_path, lambda content: content["categories"].append({"id": 3, "name": "bus"}))
    options = {"coco": coco, "trials": 2} | ({"max_new_tokens": 3} if name == "hallucination" else {})
    expected = study(HookedVLM.from_pretrained(checkpoint("qwen2_vl")), **options)
    with placed(checkpoint("qwen2_vl"), Placement.TWO_DEVICES) as model:
        found = study(model, **options)
    torch.testing.assert_close(found.arrays, expected.arrays, atol=1e-2, rtol=1e-2, equal_nan=True)
    assert found.records == expected.records


@pytest.mark.parametrize("placement", Placement if EVERY_PLACEMENT else [Placement.TWO_DEVICES])
def test_discover(checkpoint, placement, tmp_path):
    table = write_table(tmp_path, rows=9)
    folder = taught(checkpoint("qwen2_vl"), table, tmp_path / "model", planted=True)
    expected = discover(HookedVLM.from_pretrained(folder, dtype=placement.dtype), task=table)
    with placed(folder, placement) as model:
        found = discover(model, task=table)
    assert found.circuit("heads").units == expected.circuit("heads").units == [PLANTED_HEAD]
    if placement is not Placement.BFLOAT16:
        torch.testing.assert_close(found.arrays, expected.arrays, atol=2e-3, rtol=1e-3, equal_nan=True)
