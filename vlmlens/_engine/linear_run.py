"""One linearised run of a part of a job, from which any number of gradients are taken; see `_model/linearized.py`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlmlens._engine.gradients import Place
from vlmlens._engine.job import Job
from vlmlens._model.backward import through_bands
from vlmlens._model.forward import Pass, Segment, Stream, Watcher
from vlmlens._model.kernels import fast_linears
from vlmlens._model.linearized import Linearized

Reduce = Callable[[Place, Tensor], Tensor]  # what to keep of the gradient at a place


class LinearRun:
    """The activations at some places, on their own devices, and the stream that leaves the last block."""

    stream: Stream

    def __init__(self) -> None:
        self.values: dict[Place, Tensor] = {}
        self.live: dict[Place, Tensor] = {}  # the same, as functions of the earlier ones
        self._anchor = torch.zeros((), requires_grad=True)
        self._reduce: Reduce = lambda place, gradient: gradient
        self._found: dict[Place, Tensor] = {}

    def gradients(self, target: Tensor, reduce: Reduce) -> dict[Place, Tensor]:
        """What `reduce` keeps of each place's gradient. A place that the target does not depend on is left out."""
        self._reduce, self._found = reduce, {}
        torch.autograd.grad(target, self._anchor, retain_graph=True, allow_unused=True)
        return self._found

    def _cut_off(self, place: Place, x: Tensor) -> Tensor:
        self.live.setdefault(place, x)
        return x.detach()

    def _watched(self, place: Place, x: Tensor) -> Tensor:
        x = x + self._anchor
        if place not in self.values:  # and not when its layer is recomputed
            self.values[place] = x.detach()
            self.live.setdefault(place, x)
            x.register_hook(lambda gradient: self._found.update({place: self._reduce(place, gradient)}))
        return x


@contextmanager
def linear_run(job: Job, places: Iterable[Place], *, held: Iterable[Place] = ()) -> Iterator[LinearRun]:
    """No gradient passes on from the places in `held`. Layers are recomputed when they do not fit."""
    model, budget = job.model, job.budget
    found = LinearRun()
    watchers = [Watcher(place.hook_name, partial(found._cut_off, place), place.before_edits) for place in held]
    watchers += [Watcher(place.hook_name, partial(found._watched, place), place.before_edits) for place in places]
    tower_fits = budget.layers_in_a_graph(len(job) * budget.tower(job.inputs)) >= model.cfg.n_vision_layers
    layers_at_once = budget.layers_in_a_graph(len(job) * budget.graph(job.inputs.shape[1]))
    try:
        with torch.enable_grad(), Pass(model, job.inputs, watchers=watchers, linearized=True) as run:
            with Linearized(), nullcontext() if tower_fits else _recomputing_the_tower(job):
                start = run.embed()
            found.stream = through_bands(run, start, Segment(block_entries=budget.block_entries), layers_at_once)
            yield found
    finally:
        vars(found).clear()  # its hooks refer to it, and would keep the graph alive


@contextmanager
def _recomputing_the_tower(job: Job) -> Iterator[None]:
    """A block with an edit inside it is kept, since that edit would be gone when it is recomputed."""
    tower = job.model.vision
    with ExitStack() as stack:
        for points, (block, _) in zip(tower.blocks, tower.adapter.tower_blocks(), strict=True):
            if any(point.active for point in (*points.attn.values(), *points.mlp.values())):
                continue
            own = vars(block)
            stack.callback(
                partial(own.update, forward=own["forward"]) if "forward" in own else partial(own.pop, "forward")
            )
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=lambda: (nullcontext(), _AsAtFirst())
            )
        yield


class _AsAtFirst(ExitStack):
    """How a block is rerun. Each backward pass enters it anew."""

    def __enter__(self) -> Any:
        self.enter_context(Linearized())
        self.enter_context(fast_linears())
