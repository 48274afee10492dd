"""The runs that `HookedVLM` offers: a plain one, a cached one, and generation with or without a cache."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Where
from vlmlens._model.config import Config
from vlmlens._model.decoder.span import Past, Residual
from vlmlens._model.forward import Model, Pass, Segment, Watcher, final_normed
from vlmlens._model.generation import Choose, Ending, fed_columns, first_step, generate_tokens, with_room
from vlmlens._model.hooks.cache import Cache, Keeper, check_cache_fits, names_to_cache, sliced_columns
from vlmlens._model.hooks.points import Names
from vlmlens._model.memory import check_fits

Logits = Float[Tensor, "batch pos vocab"]

_COPIES_OF_A_MAP = 4  # scores and pattern, each before and after its hooks


class Runnable(Model, Protocol):
    """A `HookedVLM`, as its runs see it."""

    @property
    def cfg(self) -> Config: ...


@runtime_checkable
class ScoresARun(Protocol):
    """A metric, as the model sees it."""

    def _of_run(self, model: Any, inputs: Inputs, normed: Residual) -> Float[Tensor, " row"]: ...


Backward = ScoresARun | Callable[[Logits], Tensor]


def plain_run(model: Runnable, inputs: Inputs) -> Logits:
    with Pass(model, inputs) as run:
        return model.decoder.logits(_normed(model, run, Segment()))


def cached_run(
    model: Runnable,
    inputs: Inputs,
    names_filter: Names | None,
    pos_slice: Where | None,
    device: torch.device | str | None,
    backward: Backward | None,
) -> tuple[Logits, Cache]:
    names = names_to_cache(names_filter, model.board.points, inputs)
    columns = None if pos_slice is None else sliced_columns(inputs, pos_slice)
    wants_gradients = backward is not None
    if wants_gradients:
        check_can_differentiate("`backward`")
    check_cache_fits(
        names, model.cfg, inputs, columns, torch.device(device or model.decoder.device), 1 + wants_gradients
    )

    # Attention can spare the other queries, unless a raw hook expects to see them or a column is asked for twice.
    has_repeats = columns is not None and len(columns[0].unique()) < columns.shape[1]
    watched_queries = None if has_repeats or _has_raw_hook_on_a_map(model) else columns
    keeper = Keeper(columns, device, maps_are_sliced=watched_queries is not None)
    watchers = keeper.watchers(names, gradients=wants_gradients)
    with (
        torch.set_grad_enabled(wants_gradients or torch.is_grad_enabled()),
        Pass(model, inputs, watchers=watchers) as run,
    ):
        normed = _normed(model, run, Segment(watched_queries=watched_queries))
        logits = model.decoder.logits(normed)
        if backward is not None:
            score = backward._of_run(model, inputs, normed) if isinstance(backward, ScoresARun) else backward(logits)
            score.sum().backward()
    return logits, Cache(keeper.latest(), model, inputs, columns)


@torch.no_grad()
def generated_tokens(
    model: Runnable,
    inputs: Inputs,
    max_new_tokens: int,
    ending: Ending,
    choose: Choose,
    *,
    use_cache: bool = True,
    watchers: Iterable[Watcher] = (),
) -> list[list[int]]:
    prompt = slice(0, inputs.shape[1])
    with Pass(model, with_room(model, inputs, max_new_tokens), watchers=watchers) as run:
        embedded = run.embed()
        pasts = [Past() for _ in model.decoder.blocks] if use_cache else None
        return generate_tokens(run, embedded, first_step(embedded, prompt, pasts), ending, choose=choose)


def cached_generation(
    model: Runnable,
    inputs: Inputs,
    names_filter: Names | None,
    device: torch.device | str | None,
    max_new_tokens: int,
    ending: Ending,
    choose: Choose,
) -> tuple[list[str], Cache]:
    names = names_to_cache(names_filter, model.board.points, inputs)
    check_cache_fits(names, model.cfg, inputs, None, torch.device(device or model.decoder.device), copies=2)
    keeper = Keeper(None, device, maps_are_sliced=False)
    tokens = generated_tokens(model, inputs, max_new_tokens, ending, choose, watchers=keeper.watchers(names))
    fed_back = [row[:-1] for row in tokens]
    cache = Cache(keeper.as_one_pass(fed_columns(inputs, fed_back)), model, inputs.extended(fed_back), None)
    return [ending.text(row) for row in tokens], cache


def check_can_differentiate(what: str) -> None:
    if torch.is_inference_mode_enabled():
        raise ValueError(f"{what} needs gradients, which torch.inference_mode forbids. torch.no_grad is fine.")


def _normed(model: Runnable, run: Pass, segment: Segment) -> Residual:
    """The whole batch through every block and the final norm."""
    cfg = model.cfg
    rows, width = run.inputs.shape
    logits_size = rows * width * cfg.d_vocab * cfg.dtype.itemsize
    advice = "Run fewer rows at once with `inputs.chunks`, or use `evaluate` or `collect`, which do so themselves."
    check_fits(logits_size, cfg.device, f"The logits of {rows} × {width:,} tokens", advice)
    if _has_raw_hook_on_a_map(model):
        check_fits(
            _COPIES_OF_A_MAP * 4 * rows * cfg.n_heads * width**2,
            cfg.device,
            f"Showing a hook the attention of {rows} × {width:,} tokens",
            "Read a few queries with `run_with_cache(pos_slice=...)`, or cut attention with `knock_out`.",
        )
    stream = run.through_blocks(run.embed(), segment)
    stream.trace.warn_if_bad()
    return final_normed(model, stream)


def _has_raw_hook_on_a_map(model: Runnable) -> bool:
    hooked = [point.activation for point in model.board.points.values() if point.has_raw_hooks]
    return any(activation.is_map and not activation.in_tower for activation in hooked)
