"""Base and source runs that the user keeps, so that later sweeps need not repeat them."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.recording import Recording, Tap, record
from vlmlens._activations.sites import Site
from vlmlens._conversion import default_device_set_aside, listed
from vlmlens._engine.plan import check_sweepable, side_by_side
from vlmlens._inputs.batch import Inputs
from vlmlens._metrics.pairs import Pairs, Rows, source_and_next
from vlmlens._model.checksums import adapter_states, digest, users_hooks, weights_stamp
from vlmlens._model.devices import autocast_dtype
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import RESID_PRE
from vlmlens._model.identity import config_digest, weights_checksum
from vlmlens._model.memory import check_fits
from vlmlens._work.sharing import alone

_USUAL_SITES = ("resid_pre", "attn_out", "mlp_out", "q", "k", "v", "z")


class _Place(NamedTuple):
    activation: str
    layer: int


class _ModelState(NamedTuple):
    """A quick stamp tells that the weights are untouched. If they were touched, the checksum decides."""

    stamp: str
    checksum: str
    settings: str


@dataclass(frozen=True, eq=False, repr=False)
class KeptRuns:
    """What `keep_runs` returns. Pass it to a sweep as `kept=`."""

    _base: Inputs
    _source: Inputs | None
    _values: dict[_Place, Tensor]  # [row, pos, *features]: the base rows and then the source rows
    _state: _ModelState

    def matched(self, model: HookedVLM, base: Inputs, source: Inputs | None) -> tuple[Inputs, Inputs | None]:
        """These rows with their images encoded, if they are the kept rows and the model is as it was."""
        _check_is_plain(model)
        if _settings(model) != self._state.settings or (
            _stamp(model) != self._state.stamp and weights_checksum(model) != self._state.checksum
        ):
            raise ValueError(
                "The kept runs no longer match the model: its weights, adapters, config, precision or device have "
                "changed. Call keep_runs again."
            )
        if not _same_rows(base, self._base) or (source and not (self._source and _same_rows(source, self._source))):
            raise ValueError("The kept runs are of other base or source rows than this sweep's.")
        for picture in self._base.pictures[:1]:  # reading the tower's weights again would take a tenth of a small sweep
            assert picture.encoder is not None
            model.vision.vouch_for(picture.encoder)
        kept_source = _with_pictures_of(self._source, source) if source and self._source else None
        return _with_pictures_of(self._base, base), kept_source

    def tapped(self, rows: range, width: int, taps: Sequence[Tap]) -> Recording:
        """Taps on a chunk of `width` columns, as `record` would give them."""
        recording = {}
        index_of: dict[tuple[int, int, torch.device], tuple[Tensor, Tensor]] = {}  # layers share their columns
        for tap in taps:
            values = self._values.get(_Place(tap.activation.name, tap.layer))
            if values is None:
                raise ValueError(
                    f"The kept runs do not hold {tap.activation.name!r}; list it in keep_runs(activations=...)."
                )
            key = id(tap.columns), tap.first_row, values.device
            if key not in index_of:
                first = rows.start + (len(self._base) if tap.first_row else 0)
                kept_rows = torch.arange(first, first + len(rows), device=values.device)[:, None]
                index_of[key] = kept_rows, (tap.columns + values.shape[1] - width).to(values.device)
            recording[tap] = values[index_of[key]]
        return recording

    def _fingerprinted(self) -> None:
        """They change no result."""

    def __repr__(self) -> str:
        names = list(dict.fromkeys(place.activation for place in self._values))
        size = sum(values.nbytes for values in self._values.values())
        return f"KeptRuns({len(self._base)} row(s), {names}, {size / 1e6:,.0f} MB)"


@default_device_set_aside
def keep_runs(
    model: HookedVLM,
    base: Rows,
    source: Inputs | None = None,
    *,
    activations: str | Iterable[str] = _USUAL_SITES,
    memory: int | None = None,
) -> KeptRuns:
    """Run base and source once, and keep what sweeps need on the model's device.

    Any later `patch_sweep`, `ablation_sweep`, `path_sweep` or `edit_grid` of the same rows takes the result as
    `kept=`, whatever its positions and metric. It is refused if the model has changed. A metric that appends tokens,
    such as a long `answer_logprob`, makes fresh runs all the same.

    Args:
        model: The model, with no edits open.
        base: The rows to edit, or `Pairs`.
        source: One row for each, or one for all.
        activations: The activations that will be patched, at every layer and position.
        memory: Bytes to spend on a run, beside what is kept.
    """
    if isinstance(base, Pairs):
        base, source = base.base, source_and_next(base, source, None)[0]
    check_sweepable(model, base, *([source] if source else []))
    _check_is_plain(model)
    remembered = [kind.name for block in model.blocks for kind in block.attn.remembered]
    names = dict.fromkeys([RESID_PRE.name, *remembered, *listed(activations)])
    sites = [Site(name) for name in names]
    if in_tower := [site for site in sites if site.kind.in_tower]:
        raise ValueError(f"A sweep of {in_tower[0].activation!r} reruns the tower, so there is nothing to keep for it.")
    source = source and base._paired(source)
    both = side_by_side(base, source)
    cfg = model.cfg
    layers = {site: list(site.heads_by_layer(model)) for site in sites}
    a_token = sum(len(layers[site]) * math.prod(site.kind.shape(cfg)) for site in sites) * cfg.dtype.itemsize
    advice = "Keep fewer rows or `activations`."
    check_fits(both.shape.numel() * a_token, cfg.device, f"Keeping {len(both)} × {both.shape[1]:,} tokens", advice)

    both = model.encode(both)
    values: dict[_Place, Tensor] = {}

    def size_at(start: int, budget: Budget) -> int:
        return budget.count(2 * both.shape[1] * (a_token + budget.working))

    def keep(rows: range, budget: Budget) -> None:
        places = [*rows, *(len(base) + row for row in rows if source)]  # a pair runs together, as in a sweep
        chunk = both._chunk(places)
        columns = torch.arange(chunk.shape[1]).expand(len(chunk), -1)
        taps = [Tap(site.kind, layer, columns) for site in sites for layer in layers[site]]
        for tap, found in record(model, chunk, taps, budget).items():
            place = _Place(tap.activation.name, tap.layer)
            if place not in values:
                values[place] = found.new_zeros(*both.shape, *found.shape[2:])
            values[place][places, -chunk.shape[1] :] = found

    with model.vision.assumed_unchanged(), alone():  # each process needs its own copy
        in_chunks(len(base), Budget.of(cfg, memory), size_at, keep, "Keeping")
    kept_source = source and source._with_rows(both.rows[len(base) :])
    state = _ModelState(_stamp(model), weights_checksum(model), _settings(model))
    return KeptRuns(base._with_rows(both.rows[: len(base)]), kept_source, values, state)


def _stamp(model: HookedVLM) -> str:
    modules = list(model.original_model.modules())
    return digest(weights_stamp(modules), adapter_states(modules))


def _settings(model: HookedVLM) -> str:
    return digest(config_digest(model), model.device, model.dtype, autocast_dtype(model.device))


def _same_rows(first: Inputs, second: Inputs) -> bool:
    same_pictures = [picture.key for picture in first.pictures] == [picture.key for picture in second.pictures]
    layouts = (
        [x.tolist() for x in (each.tokens, each.positions, *(each._group_bounds or ()))] for each in (first, second)
    )
    return same_pictures and operator.eq(*layouts)


def _with_pictures_of(kept: Inputs, inputs: Inputs) -> Inputs:
    """Equal tokens may still differ in where the prompt ends, or in a space that was left for the answer."""
    rows = []
    for row, kept_row in zip(inputs.rows, kept.rows, strict=True):
        pairs = zip(row.pictures, kept_row.pictures, strict=True)
        pictures = (replace(picture, features=known.features, encoder=known.encoder) for picture, known in pairs)
        rows.append(replace(row, pictures=tuple(pictures)))
    return inputs._with_rows(rows)


def _check_is_plain(model: HookedVLM) -> None:
    if model.edits or any(map(users_hooks, model.original_model.modules())):
        raise ValueError(
            "Kept runs are those of the plain model, so they cannot be made or used under `model.edited` or a torch "
            "hook."
        )
