"""Trials in chunks on disk: written as they finish, shared among processes, and found again on resuming.

A *stage* is one loop of a study over its trials. It is cut into chunks with fixed bounds, and each chunk is a file
named by its bounds and by what it depends on. Resuming, adding trials, mending a damaged file and sharing the work
among processes are all the same act: computing the chunks that are missing.
"""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vlmlens._model.memory import is_out_of_memory
from vlmlens._storage.files import DamagedFileError, StoredTensors, read_tensors, write_tensors
from vlmlens._work.processes import is_main, rank_and_count, wait_for_all
from vlmlens.runs._folder import label_of
from vlmlens.runs._result import as_json

Compute = Callable[[range], Mapping[Any, Tensor | list[Any]]]


class Trials(Mapping[Any, Any]):
    """What a stage found: under each name, a tensor or list with one entry a trial.

    A name may be any value, such as a `Condition`. It is filed under its text, and looked up the same way.
    """

    def __init__(self, by_name: dict[str, Any]) -> None:
        self._by_name = by_name

    def __getitem__(self, name: Any) -> Any:
        return self._by_name[str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"Trials({list(self)})"


@dataclass(frozen=True)
class TrialFiles:
    folder: Path
    name: str
    count: int
    chunk_size: int
    given: Any  # whatever else the trials depend on; if it changes, they are made anew
    stamp: str  # of the run's claim

    @property
    def chunks(self) -> list[range]:
        return [range(self.count)[start : start + self.chunk_size] for start in range(0, self.count, self.chunk_size)]

    def path(self, chunk: range) -> Path:
        given = hashlib.sha256(json.dumps(as_json(self.given), sort_keys=True).encode()).hexdigest()[:12]
        return self.folder / f"{self.name}-{given}-{chunk.start}-{chunk.stop}.safetensors"

    def write(self, chunk: range, values: Mapping[str, Any]) -> None:
        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        lists = {name: as_json(x) for name, x in values.items() if name not in tensors}
        notes = {
            "lists": json.dumps(lists),
            "order": json.dumps(list(tensors)),
            "chunk": label_of(self.stamp, self.path(chunk)),
        }
        write_tensors(self.path(chunk), tensors, notes)

    def read(self, chunk: range) -> StoredTensors:
        path = self.path(chunk)
        stored = read_tensors(path)
        if stored.notes.get("chunk") != label_of(self.stamp, path):
            raise DamagedFileError(f"{path} is damaged: it holds other trials than its name says.")
        return stored


def run_trials(
    stage: TrialFiles, compute: Compute, *, chunks_at_once: int = 1, prepare: Callable[[range], None] | None = None
) -> Trials:
    """Compute this process's share of the missing chunks, wait for the others, and join all the chunks.

    `compute` may be given several consecutive chunks as one range. `prepare` is told of each range one step ahead.
    """
    missing = [chunk for chunk in stage.chunks if not _is_whole(stage, chunk)]
    wait_for_all()  # so that all agree on what is missing
    rank, processes = rank_and_count()
    waiting = missing[len(missing) * rank // processes : len(missing) * (rank + 1) // processes]
    with tqdm(
        total=stage.count,
        initial=stage.count - sum(map(len, missing)),
        desc=f"{stage.folder.parent.name}: {stage.name}",
        unit="trial",
        disable=not (waiting and is_main()),
    ) as progress:
        while waiting:
            group = _leading_run(waiting, chunks_at_once)
            if prepare and (following := _leading_run(waiting[len(group) :], chunks_at_once)):
                prepare(_span(following))
            try:
                _compute_and_write(stage, compute, group)
            except RuntimeError as error:
                if len(group) == 1 or not is_out_of_memory(error):
                    raise
                chunks_at_once = len(group) // 2
                continue
            waiting = waiting[len(group) :]
            progress.update(min(len(_span(group)) * processes, stage.count - progress.n))
    wait_for_all()
    return _joined(stage)


def _is_whole(stage: TrialFiles, chunk: range) -> bool:
    try:
        stage.read(chunk)
    except FileNotFoundError:
        return False
    except DamagedFileError as error:
        warnings.warn(f"{error} Its trials will be run again.", stacklevel=2)
        return False
    return True


def _leading_run(chunks: Sequence[range], most: int) -> list[range]:
    """The first chunks, as long as each follows on the one before."""
    run: list[range] = []
    for chunk in chunks[:most]:
        if run and chunk.start != run[-1].stop:
            break
        run.append(chunk)
    return run


def _span(chunks: Sequence[range]) -> range:
    return range(chunks[0].start, chunks[-1].stop)


def _compute_and_write(stage: TrialFiles, compute: Compute, chunks: Sequence[range]) -> None:
    trials = _span(chunks)
    values = {str(name): entries for name, entries in compute(trials).items()}
    for name, entries in values.items():
        if not isinstance(entries, Tensor | list) or len(entries) != len(trials):
            raise ValueError(
                f"The stage {stage.name!r} must return, under {name!r}, a tensor or list with one entry for each of "
                f"the {len(trials)} trials that it was given."
            )
    for chunk in chunks:
        part = slice(chunk.start - trials.start, chunk.stop - trials.start)
        stage.write(chunk, {name: entries[part] for name, entries in values.items()})


def _joined(stage: TrialFiles) -> Trials:
    joined: dict[str, Any] = {}
    for chunk in stage.chunks:
        if not stage.path(chunk).exists():
            raise ValueError(f"{stage.path(chunk)} is missing. All processes must see the same --out folder.")
        tensors, notes = stage.read(chunk)
        lists = json.loads(notes["lists"])
        if joined and joined.keys() != lists.keys() | tensors.keys():
            raise ValueError(f"{stage.path(chunk)} holds other names than the stage's earlier trials.")
        for name, entries in lists.items():
            joined.setdefault(name, []).extend(entries)
        for name in json.loads(notes["order"]):
            entries = tensors[name]  # copied into place, so that the chunks are never all held twice
            if name not in joined:
                joined[name] = entries.new_empty(stage.count, *entries.shape[1:])
            if entries.shape[1:] != joined[name].shape[1:]:
                raise ValueError(
                    f"The stage {stage.name!r} gave {name!r} the shape {list(joined[name].shape[1:])} in some trials "
                    f"and {list(entries.shape[1:])} in others. Return a list for values that differ in length."
                )
            joined[name] = joined[name].to(torch.promote_types(joined[name].dtype, entries.dtype))
            joined[name][chunk.start : chunk.stop] = entries
    return Trials(joined)
