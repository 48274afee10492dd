"""How good an autoencoder is on held-out rows, beside PCA and an autoencoder that was never trained."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.dictionary import Dictionary, is_usual
from vlmlens._activations.sites import Site
from vlmlens._dictionaries.shards import Shards, Tokens, tokens_of
from vlmlens._edits.changes import Edit, Rewrite
from vlmlens._edits.rules import Formula
from vlmlens._engine.generation import written_tokens
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.answers import exactly
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.metrics import answer_logprob
from vlmlens._metrics.reading import Metric
from vlmlens._model.generation import Ending
from vlmlens._model.hooked import HookedVLM
from vlmlens._storage.values import storable
from vlmlens._work.progress import progress
from vlmlens.analysis._intervals import Interval, bootstrap, ratio

SAE, PCA, UNTRAINED = "autoencoder", "PCA", "untrained"
_ANSWER_TOKENS = 16
_TOKENS_AT_ONCE = 2048

Rebuild = Callable[[Tokens], Tokens]


@storable
class Quality(NamedTuple):
    """Scores on the held-out rows."""

    explained_variance: Interval
    """1 minus the squared error over the squared distance from the training mean."""
    loss_recovered: Interval
    """With the reconstruction spliced in, 1 is the plain model's loss, and 0 is the loss with the mean in its place."""
    active_features: Interval
    """How many features or components a token uses."""


class Tallies(NamedTuple):
    frequency: Float[Tensor, " feature"]
    largest: Float[Tensor, " feature"]
    n_tokens: int


@torch.no_grad()
def feature_tallies(dictionary: Dictionary, data: Iterable[Tokens]) -> Tallies:
    counts, largest, n_tokens = torch.zeros(dictionary.size), torch.zeros(dictionary.size), 0
    for part in progress("Counting features", (part for tokens in data for part in tokens.split(_TOKENS_AT_ONCE))):
        codes = dictionary.encode(part)
        counts += (codes != 0).sum(0)
        largest = largest.maximum(codes.amax(0)) if len(part) else largest
        n_tokens += len(part)
    return Tallies(counts / max(1, n_tokens), largest, n_tokens)


@torch.no_grad()
def quality(
    model: HookedVLM,
    site: Site,
    sae: Any,
    untrained: Any,
    k: int,
    shards: Shards,
    rows: Inputs,
    metric: Metric | None,
    memory: int | None,
) -> dict[str, Quality]:
    """PCA keeps as many components as the autoencoder has features active."""
    components = _components(shards, k)
    encoders: dict[str, Rebuild] = {
        SAE: sae.encode,
        PCA: lambda x: (x - shards.mean) @ components,
        UNTRAINED: untrained.encode,
    }
    rebuilds: dict[str, Rebuild] = {
        SAE: sae,
        PCA: lambda x: shards.mean + encoders[PCA](x) @ components.T,
        UNTRAINED: untrained,
    }
    groups = rows.groups
    spreads = []
    errors: dict[str, list[Tensor]] = {name: [] for name in rebuilds}
    active: dict[str, list[Tensor]] = {name: [] for name in rebuilds}
    encoded = model.encode(rows) if metric is None or not site.kind.in_tower else rows
    rows = rows if site.kind.in_tower else encoded
    for row in rows.chunks(1):
        tokens = tokens_of(model, row, site, memory).float()
        tokens = tokens[is_usual(tokens, shards.longest)[:, 0]]
        spreads.append((tokens - shards.mean).square().sum())
        for name, rebuild in rebuilds.items():
            errors[name].append((tokens - rebuild(tokens)).square().sum())
            active[name].append((encoders[name](tokens) != 0).sum(1).float().mean().nan_to_num())

    edits = {name: _spliced(site, rebuild, shards.longest) for name, rebuild in rebuilds.items()}
    edits["mean"] = _spliced(site, shards.mean.expand_as, shards.longest)
    job = Job.of(
        model,
        rows,
        metric=metric or _own_answers(model, encoded, memory),
        memory=memory,
        needs_tower=site.kind.in_tower,
    )
    changes = score_edits(job, list(edits.values())).by_edit
    spread = torch.stack(spreads)
    return {
        name: Quality(
            ratio(spread - torch.stack(errors[name]), spread, groups=groups).within(None, 1),
            ratio(changes[:, place] - changes[:, -1], -changes[:, -1], groups=groups),
            bootstrap(torch.stack(active[name]), groups=groups),
        )
        for place, name in enumerate(rebuilds)
    }


def _components(shards: Shards, count: int) -> Float[Tensor, "feature component"]:
    covariance = torch.zeros(len(shards.mean), len(shards.mean))
    for tokens in shards:
        standard = (tokens - shards.mean) / shards.scale
        covariance += standard.T @ standard / shards.n_tokens
    return torch.linalg.eigh(covariance).eigenvectors[:, -count:]


def _spliced(site: Site, rebuild: Rebuild, longest: float) -> Edit:
    def rebuilt(x: Tensor) -> Tensor:
        flat = x.flatten(3).cpu().float()
        return rebuild(flat).where(is_usual(flat, longest), flat).to(x).view_as(x)

    return Edit((Rewrite("splice", site, Formula(rebuilt)),))


def _own_answers(model: HookedVLM, rows: Inputs, memory: int | None) -> Metric:
    """A chunk takes its answers by its rows' numbers in the whole batch, so the other numbers get a stand-in."""
    ending = [min(Ending.of(model, ()).tokens)]
    written = dict(zip(rows.numbers, written_tokens(model, rows, _ANSWER_TOKENS, memory), strict=True))
    return answer_logprob([exactly(written.get(number) or ending) for number in range(rows.total)])
