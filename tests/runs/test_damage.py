"""Truncate, zero or swap any stored file: the run rebuilds it or names it, and good results are kept."""

import shutil
import warnings
from itertools import permutations
from pathlib import Path

import pytest
import torch

from tests.binding.data import write_coco
from tests.plain import STEM, TEXT, picture
from vlmlens import Activations, ClassMeans, Site, at, binding, collect
from vlmlens.runs import Result

TRIALS = 4
FILES = [
    "results.json",
    "run.json",
    "arrays.safetensors",
    "trials/sweep*-0-2.*",
    "trials/sweep*-2-4.*",
    "trials/suff*-0-2.*",
]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


def empty(path):
    path.write_bytes(b"")


def zero_all(path):
    path.write_bytes(bytes(path.stat().st_size))


def zero_the_data(path):
    """The file still parses."""
    content = path.read_bytes()
    if path.suffix == ".json":
        path.write_bytes(content.replace(b'"trials": 4', b'"trials": 0'))
    else:
        header = 8 + int.from_bytes(content[:8], "little")
        path.write_bytes(content[:header] + bytes(len(content) - header))


DAMAGES = [truncate, empty, zero_all, zero_the_data]


@pytest.fixture(scope="module")
def finished(load, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, binding.circuit(load("qwen2_vl"), trials=TRIALS, out=out)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0] / "circuit", tmp_path / "circuit")


def assert_same(found, expected):
    assert found.headline == expected.headline and found.records == expected.records
    assert all(torch.equal(found.arrays[name], values) for name, values in expected.arrays.items())


def rerun_mends_or_names(model, folder, expected, paths):
    with warnings.catch_warnings(action="ignore"):
        try:
            assert_same(Result.load(folder), expected)
        except (ValueError, FileNotFoundError) as error:
            assert any(str(path) in str(error) for path in paths)
        before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        try:
            binding.circuit(model, trials=TRIALS, out=folder.parent)
        except ValueError as error:
            assert any(str(path) in str(error) for path in paths)
            assert all(path.read_bytes() == content for path, content in before.items())
        else:
            assert_same(Result.load(folder), expected)


@pytest.mark.parametrize(
    "damage", [truncate, *(pytest.param(damage, marks=pytest.mark.slow) for damage in [*DAMAGES[1:], Path.unlink])]
)
@pytest.mark.parametrize("name", FILES)
def test_one_damaged_file_is_rebuilt(model, finished, folder, name, damage):
    (path,) = folder.glob(name)
    damage(path)
    rerun_mends_or_names(model, folder, finished[1], [path])
    assert_same(Result.load(folder), finished[1])


@pytest.mark.parametrize("names", [pair for pair in permutations(FILES, 2) if pair[0] < pair[1]], ids=" ".join)
@pytest.mark.slow
def test_two_swapped_files_are_rebuilt_or_named(model, finished, folder, names):
    first, second = (next(folder.glob(name)) for name in names)
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    rerun_mends_or_names(model, folder, finished[1], [first, second])


@pytest.fixture(scope="module")
def other(load, tmp_path_factory):
    out = tmp_path_factory.mktemp("other")
    binding.circuit(load("qwen2_vl"), trials=TRIALS, seed=1, out=out)
    return out / "circuit"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_a_whole_file_from_another_run_is_not_used(model, finished, folder, other, name):
    (path,) = folder.glob(name)
    shutil.copy(next(other.glob(name)), path)
    rerun_mends_or_names(model, folder, finished[1], [path])


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", [Activations, ClassMeans])
def test_damaged_activations_name_their_file(model, tmp_path, kind, damage):
    inputs = model.prepare([TEXT] * 2, [picture(0), picture(1)], prefill=STEM)
    values = collect(model, inputs, Site("z", where=at.last))
    path = tmp_path / "values.safetensors"
    (values if kind is Activations else values.class_means(["a", "b"])).save(path)
    damage(path)
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        kind.load(path)


def test_a_picture_that_changes_but_keeps_its_size_is_noticed(model, finished, tmp_path):
    data = write_coco(tmp_path / "data")
    path = data / "val2017" / "0.png"
    picture(0, (200, 100)).save(path, compress_level=0)
    size = path.stat().st_size
    binding.steer(model, scenes=data, circuit=finished[1], trials=2, out=tmp_path)
    picture(99, (200, 100)).save(path, compress_level=0)
    assert path.stat().st_size == size
    with pytest.raises(ValueError, match="data_checksum"):
        binding.steer(model, scenes=data, circuit=finished[1], trials=2, out=tmp_path)
