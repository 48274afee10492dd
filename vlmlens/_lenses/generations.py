"""Watching a generation step by step, in memory that grows with its length and not with the square of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._activations.values import stacked_with_gaps
from vlmlens._conversion import integer
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.logit_lens import TOKENS_AT_ONCE, Reader, Unembedding
from vlmlens._measurement import Measurement
from vlmlens._model.decoder.span import Past
from vlmlens._model.forward import Pass, Watcher
from vlmlens._model.generation import Ending, Sampling, first_step, generate_tokens, with_room
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import PATTERN, RESID_POST, Activation
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._storage.values import storable
from vlmlens.analysis._intervals import Interval, bootstrap


@storable
class Steps(NamedTuple):
    """One row's generation. Step n is the run that chose its token n, and what was not asked for is None."""

    tokens: list[int]
    text: str
    attention: Float[Tensor, "step layer head region"] | None
    """NaN in a layer of linear attention."""
    guesses: Int[Tensor, "step layer"] | None
    """The lens's likeliest token."""
    probabilities: Float[Tensor, "step layer"] | None
    """The lens's probability of the token that was written."""
    activations: Float[Tensor, "step layer *features"] | None


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Measurement):
    """What `watch_generation` returns."""

    rows: list[Steps]
    layers: list[int]
    regions: list[str]
    prompts: Inputs

    @property
    def texts(self) -> list[str]:
        """Each row's new text."""
        return [row.text for row in self.rows]

    def before(self, step: int) -> Inputs:
        """The prompts with the tokens before this step. Generate from them to resample the rest, or to edit it."""
        step = integer(step, "`step`", minimum=0)
        if short := [place for place, row in enumerate(self.rows) if len(row.tokens) <= step]:
            raise ValueError(
                f"Row {short[0]} ended after {len(self.rows[short[0]].tokens)} step(s), so it has no step {step}."
            )
        return self.prompts.extended([row.tokens[:step] for row in self.rows])

    def frame(self) -> pd.DataFrame:
        """One line for each row, step and layer. Each region has a column, with the mean attention of the heads."""
        pieces = self.prompts.rows[0].vocabulary.pieces
        tables = []
        for place, row in enumerate(self.rows):
            steps, layers = torch.cartesian_prod(torch.arange(len(row.tokens)), torch.tensor(self.layers)).T.tolist()
            words = pieces(row.tokens)
            columns: dict[str, Any] = {
                "row": place,
                "step": steps,
                "token": [words[step] for step in steps],
                "layer": layers,
            }
            if row.attention is not None:
                columns |= zip(self.regions, row.attention.nanmean(2).flatten(0, 1).T.numpy(), strict=True)
            if row.guesses is not None and row.probabilities is not None:
                columns |= {
                    "guess": pieces(row.guesses.flatten().tolist()),
                    "probability": row.probabilities.flatten().numpy(),
                }
            if row.activations is not None:
                columns["vector"] = list(row.activations.flatten(0, 1).float().numpy())
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def _estimates(self) -> dict[str, Interval]:
        """By step, over the rows that reach it."""
        table = self.frame()
        if "vector" in table:
            table["length"] = [float((vector**2).sum() ** 0.5) for vector in table["vector"]]
        names = [name for name in (*self.regions, "probability", "length") if name in table]
        means = table.groupby(["row", "step"])[names].mean().unstack().dropna(axis=1)
        by_name = {name: torch.tensor(means[name].to_numpy()) for name in names}
        return {
            name: bootstrap(x, groups=self.prompts.groups).labelled({"step": range(x.shape[1])})
            for name, x in by_name.items()
        }

    def __repr__(self) -> str:
        means = "".join(f"; mean {name} {found.mean.mean():.3g}" for name, found in self._estimates().items())
        return f"Generation({len(self.rows)} rows, the first {self.texts[0]!r}{means})"


class _Asked(NamedTuple):
    layers: list[int]
    regions: list[Where]
    reader: Reader | None
    kind: Activation | None


@torch.no_grad()
@method
def watch_generation(
    model: HookedVLM,
    inputs: Inputs,
    *,
    attention: Mapping[str, Where] | None = None,
    lens: bool | Reader = False,
    activation: str | None = None,
    layers: int | Iterable[int] | None = None,
    max_new_tokens: int = 32,
    stop: Any = (),
    memory: int | None = None,
    **sampling: Any,
) -> Generation:
    """Generate, and record something of the token that predicts each new one. Open edits apply.

    Args:
        model: The model.
        inputs: The prompts.
        attention: Named regions, such as `{"picture": at.image()}`. Each head's attention to each is recorded.
        lens: True for the logit lens, or a fitted lens.
        activation: An activation to keep, such as "resid_post".
        layers: Only these layers.
        max_new_tokens: As for `generate`.
        stop: As for `generate`.
        memory: Bytes to spend on activations.
        **sampling: `temperature`, `top_k`, `top_p` and `seed`, as for `generate`.
    """
    if not (attention or lens or activation):
        raise ValueError("Say what to record: `attention`, `lens` or `activation`.")
    site = Site(activation or RESID_POST.name, layers=layers)
    if not site._in_blocks:
        raise ValueError(f"{activation!r} is not made anew at each step in the decoder's layers.")
    reader = Unembedding() if lens is True else lens or None
    asked = _Asked(
        list(site.heads_by_layer(model)), list((attention or {}).values()), reader, site.kind if activation else None
    )
    if reader and (missing := set(asked.layers) - set(reader.layers_in(model))):
        raise ValueError(f"This {reader.name} was not fitted for layer {min(missing)}; pass `layers`.")
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory).encoded
    job = replace(job, base=with_room(model, job.base, max_new_tokens), needs_tower=True)

    def bytes_a_row(budget: Budget) -> int:
        return job.base.shape[1] * (2 * budget.past + budget.working) + budget.tower(job.base) + 4 * budget.cfg.d_vocab

    work = partial(_watched, asked, Ending.of(model, stop), Sampling.of(inputs, **sampling))
    rows = [row for part in job.map(work, bytes_a_row, "Generating") for row in part]
    return Generation(rows, asked.layers, list(map(str, attention or ())), inputs, identity=ModelIdentity.of(model))


def _watched(asked: _Asked, ending: Ending, sampling: Sampling, part: Job) -> list[Steps]:
    model, rows = part.model, part.base
    seen: dict[tuple[Activation, int], list[Tensor]] = defaultdict(list)
    regions = torch.stack([rows.select(where) for where in asked.regions] or [rows.mask], dim=-1).float()

    def keep(kind: Activation, layer: int, x: Tensor) -> Tensor:
        last = x[:, :, -1].cpu() @ regions[:, : x.shape[-1]] if kind.is_map else x[:, -1].to("cpu", copy=True)
        seen[kind, layer].append(last)
        return x

    kinds = {
        kind
        for kind, wanted in ((PATTERN, asked.regions), (RESID_POST, asked.reader), (asked.kind, True))
        if kind and wanted
    }
    watchers = [Watcher(kind.hook_name(layer), partial(keep, kind, layer)) for kind in kinds for layer in asked.layers]
    width = rows.shape[1] - rows.rows[0].n_appended
    with Pass(model, rows, watchers=watchers) as run:
        embedded = run.embed()
        step = first_step(embedded, slice(0, width), [Past() for _ in model.blocks])
        step = replace(step, watched_queries=torch.tensor([[width - 1]]), block_entries=part.budget.block_entries)
        written = generate_tokens(run, embedded, step, ending, choose=sampling.for_rows(rows))

    def recorded(kind: Activation, row: int, n_steps: int) -> Tensor:
        absent = torch.empty(n_steps, 0, len(asked.regions))
        by_layer = [
            torch.stack([x[row] for x in seen[kind, layer][:n_steps]]) if seen[kind, layer] else absent
            for layer in asked.layers
        ]
        return stacked_with_gaps(by_layer)

    found = []
    for row, tokens in enumerate(written):
        guesses = probabilities = None
        if asked.reader:
            guesses, probabilities = _read(
                model, asked.reader, asked.layers, recorded(RESID_POST, row, len(tokens)), tokens
            )
        attention = recorded(PATTERN, row, len(tokens)) if asked.regions else None
        activations = recorded(asked.kind, row, len(tokens)) if asked.kind else None
        found.append(Steps(tokens, ending.text(tokens), attention, guesses, probabilities, activations))
    return found


def _read(
    model: HookedVLM, reader: Reader, layers: list[int], states: Float[Tensor, "step layer d_model"], tokens: list[int]
) -> tuple[Int[Tensor, "step layer"], Float[Tensor, "step layer"]]:
    guesses, probabilities = torch.zeros(states.shape[:2], dtype=torch.long), torch.zeros(states.shape[:2])
    for place, layer in enumerate(layers):
        for steps in torch.arange(len(tokens)).split(TOKENS_AT_ONCE):
            read = reader.logits(model, states[steps, place], layer).softmax(-1).cpu()
            guesses[steps, place], probabilities[steps, place] = (
                read.argmax(-1),
                read[range(len(steps)), torch.tensor(tokens)[steps]],
            )
    return guesses, probabilities
