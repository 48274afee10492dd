"""Trials in chunks on disk: written as they finish, shared among processes, and found again on resuming."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens.runs.processes import is_main, rank_and_count, wait_for_all
from vlmlens.runs.result import as_json
from vlmlens.storage import read_tensors, write_tensors

Compute = Callable[[range], Mapping[str, Tensor | list[Any]]]


def run_trials(folder: Path, stage: str, count: int, compute: Compute, batch: int, given: Any) -> dict[str, Any]:
    """Join what `compute` returns for each chunk of trial indices.

    Chunks have fixed bounds, so a resumed, sharded or lengthened run does the arithmetic of an unbroken one.
    `given` is whatever else the trials depend on; if it changes, they are made anew.
    """
    digest = hashlib.sha256(json.dumps(as_json(given), sort_keys=True).encode()).hexdigest()[:12]
    chunks = [range(count)[start : start + batch] for start in range(0, count, batch)]
    paths = [folder / f"{stage}-{digest}-{chunk.start}-{chunk.stop}.safetensors" for chunk in chunks]
    rank, processes = rank_and_count()
    missing = [(chunk, path) for chunk, path in zip(chunks, paths, strict=True) if not path.exists()]
    wait_for_all()  # so that all agree on what is missing
    mine = missing[rank::processes]
    done = count - sum(len(chunk) for chunk, _ in missing)
    with tqdm(
        total=count,
        initial=done,
        desc=f"{folder.parent.name}: {stage}",
        unit="trial",
        disable=not (mine and is_main()),
    ) as progress:
        for chunk, path in mine:
            values = compute(chunk)
            lists = {name: as_json(x) for name, x in values.items() if not isinstance(x, Tensor)}
            tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
            write_tensors(path, tensors, {"lists": json.dumps(lists), "order": json.dumps(list(tensors))})
            progress.update(min(len(chunk) * processes, count - progress.n))
    wait_for_all()
    return _joined(paths, count)


def _joined(paths: list[Path], count: int) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    filled: dict[str, int] = {}
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} is missing. All processes must see the same --out folder.")
        try:
            tensors, notes = read_tensors(path)
        except ValueError as error:
            raise ValueError(f"{error} Delete it, and its trials will be run again.") from None
        for name, values in json.loads(notes["lists"]).items():
            joined.setdefault(name, []).extend(values)
        for name in json.loads(notes["order"]):
            x = tensors[name]  # copied into place, so that the chunks are never all held twice
            if name not in joined:
                joined[name], filled[name] = torch.empty(count, *x.shape[1:], dtype=x.dtype), 0
            joined[name][filled[name] : filled[name] + len(x)] = x
            filled[name] += len(x)
    assert all(rows == count for rows in filled.values()), "a stage's tensors have one entry a trial"
    return joined
