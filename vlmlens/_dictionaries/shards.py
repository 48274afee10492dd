"""A site's activations on disk, a few rows to a file, so that memory does not grow with the data."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.collecting import collect
from vlmlens._activations.dictionary import is_usual
from vlmlens._activations.sites import Site
from vlmlens._inputs.batch import Inputs
from vlmlens._model.checksums import digest
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.overflow import NonFiniteError
from vlmlens._storage.files import DamagedFileError, read_tensors, write_tensors
from vlmlens._work.progress import progress

Tokens = Float[Tensor, "token feature"]  # a site's heads lie side by side

BUFFER_BYTES = 2**30
_SHARD_BYTES = 2**24
_SHARD_ROWS = 16
_OUTSIZED = 5  # times a typical length


class Shard(NamedTuple):
    path: Path
    label: str  # of the model, the site and the rows
    n_entries: int


@dataclass(frozen=True)
class Shards:
    """The files, and the mean and size of what they hold."""

    files: list[Shard]
    n_tokens: int
    mean: Float[Tensor, " feature"]
    scale: float  # the root mean square of an entry's distance from the mean
    longest: float  # the length beyond which a token is left out

    def __iter__(self) -> Iterator[Tokens]:
        return (self._kept(shard) for shard in self.files)

    def drawn(self, rng: np.random.Generator) -> list[int]:
        """Random shards, as many as fill the buffer."""
        order = rng.permutation(len(self.files))
        sizes = np.cumsum([4 * self.files[number].n_entries for number in order])
        return sorted(order[: max(1, int((sizes <= BUFFER_BYTES).sum()))].tolist())

    def standardised(self, numbers: list[int]) -> Tokens:
        return torch.cat([self._kept(self.files[number]) for number in numbers]).sub_(self.mean).div_(self.scale)

    def _kept(self, shard: Shard) -> Tokens:
        tokens = _read(shard.path)
        return tokens[is_usual(tokens, self.longest)[:, 0]]


def tokens_of(model: HookedVLM, rows: Inputs, site: Site, memory: int | None) -> Tokens:
    """The selected tokens of every row, one after another."""
    found = collect(model, rows, site, memory=memory)
    assert found.counts is not None
    tokens = found.values[:, 0][torch.arange(found.values.shape[2]) < found.counts[:, None]].flatten(1)
    if not tokens.isfinite().all():
        raise NonFiniteError(f"{site} holds NaN or infinity in one of the rows {list(rows.numbers)}.")
    return tokens


def small_chunks(model: HookedVLM, batches: Iterable[Inputs], site: Site) -> Iterator[Inputs]:
    for batch in batches:
        model._check_inputs(batch)
        a_row = 4 * int(site.select(batch).sum(1).max()) * math.prod(site.kind.shape(model.cfg))
        yield from batch.chunks(min(_SHARD_ROWS, max(1, _SHARD_BYTES // a_row)))


def write_shards(
    model: HookedVLM, batches: Iterable[Inputs], site: Site, folder: Path, stamp: str, memory: int | None
) -> Shards:
    """Run the rows whose files are missing or damaged. `stamp` stands for the model."""
    files = []
    lengths = []  # each row's longest, and its typical one
    with progress("Recording") as bar:
        for number, rows in enumerate(small_chunks(model, batches, site)):
            selected = site.select(rows).tolist()
            label = digest(
                stamp,
                site.activation,
                list(site.heads_by_layer(model)),
                selected,
                [row.digest for row in rows.rows],
            )
            path = folder / f"activations-{number}.safetensors"
            if not _is_whole(path, label):
                write_tensors(path, {"tokens": tokens_of(model, rows, site, memory)}, {"shard": label})
            tokens = _read(path)
            files.append(Shard(path, label, tokens.numel()))
            by_row = tokens.norm(dim=1).split(list(map(sum, selected)))
            lengths += [(float(row.max()), _typical(row, site)) for row in by_row if len(row)]
            bar.update(len(rows))
    limit = _OUTSIZED * float(np.median([row[-1] for row in lengths])) if lengths else 0
    is_needed = limit and any(row[0] > limit for row in lengths)
    return _measured(Shards(files, 0, torch.empty(0), 1, limit if is_needed else math.inf), site)


def _typical(lengths: Float[Tensor, " token"], site: Site) -> float:
    """A tower has dozens of registers. A decoder has a sink or two, and its image tokens may all be long."""
    return float(lengths.median() if site.kind.axis == "patch" else lengths.topk(min(3, len(lengths))).values[-1])


def _measured(shards: Shards, site: Site) -> Shards:
    count = 0
    sums = squares = torch.zeros((), dtype=torch.double)
    for tokens in shards:
        count += len(tokens)
        sums = sums + tokens.double().sum(0)
        squares = squares + tokens.double().square().sum(0)
    variance = float((squares / count - (sums / count).square()).mean()) if count else 0
    if variance <= 1e-10 * float(squares.mean()) / max(1, count):
        raise ValueError(f"{site} does not vary over these {count} tokens, so there is nothing to learn.")
    return replace(shards, n_tokens=count, mean=(sums / count).float(), scale=math.sqrt(variance))


def _read(path: Path) -> Tokens:
    return read_tensors(path).tensors["tokens"].float()


def _is_whole(path: Path, label: str) -> bool:
    try:
        stored = read_tensors(path).notes.get("shard")
    except (FileNotFoundError, DamagedFileError):
        return False
    if stored != label:
        raise ValueError(f"{path.parent} holds activations of another model, site or data. Give a new folder.")
    return True
