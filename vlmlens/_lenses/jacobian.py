"""The Jacobian lens: each layer's map is the mean slope of the layers after it."""

from collections.abc import Callable, Iterable
from functools import partial, reduce

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._activations.budget import Budget
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._engine.prefix import Prefix
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._inputs.selectors import Where
from vlmlens._inputs.splits import HeldOut, split_rows
from vlmlens._lenses.divergence import TEXT
from vlmlens._lenses.linear import LinearLens, with_scores
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens._model.running import check_can_differentiate
from vlmlens._work.progress import progress
from vlmlens._work.sharing import from_each_process, own_share


@method
def fit_jacobian_lens(
    model: HookedVLM,
    inputs: Inputs,
    *,
    where: Where = TEXT,
    layers: int | Iterable[int] | None = None,
    held_out: HeldOut = 0.25,
    seed: int = 0,
    memory: int | None = None,
) -> LinearLens:
    """For each layer, average the Jacobian of the last block's output with respect to that layer's.

    A selected token's effects on itself and on the other selected tokens are summed, and then averaged over tokens and
    rows. It is exact, and takes `d_model` backward passes a row, each from the first selected token on.
    """
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory)
    check_can_differentiate("The Jacobian lens")
    split = split_rows(inputs.groups, held_out, integer(seed, "The seed", minimum=0))
    inputs = job.encoded.base
    chosen = list(Site(RESID_POST.name, layers=layers).heads_by_layer(model))
    own = own_share(split.fitted)
    width = model.cfg.d_model

    def summed() -> Tensor:
        total = torch.zeros(len(chosen), width, width)
        with progress("Jacobian lens", total=len(own) * width, unit="pass") as bar:
            for row in own:
                total += _jacobians(model, inputs._chunk([row]), where, chosen, job.budget, bar.update) / len(
                    split.fitted
                )
        return total

    matrices = reduce(torch.add, from_each_process(summed))
    identity = ModelIdentity.of(model, with_layers=True)
    lens = LinearLens("Jacobian lens", tuple(chosen), matrices, torch.zeros(len(chosen), width), {}, identity=identity)
    return with_scores(model, lens, inputs, split.held_out, where, memory)


def _jacobians(
    model: HookedVLM, row: Inputs, where: Where, layers: list[int], budget: Budget, advance: Callable[[int], object]
) -> Float[Tensor, "layer d_in d_out"]:
    """The row is run in several variants, and each backward pass asks every variant for another output dimension."""
    width = model.cfg.d_model
    mask = row.select(where)
    prefix = Prefix(model, row, layers[0], first_column(mask), budget)
    count = min(width, budget.count(len(model.blocks) * prefix.layer_bytes, share=0.5))
    nudges = torch.zeros(len(layers), count, 1, width, requires_grad=True)
    found = []
    with torch.enable_grad():
        changes = [
            Rewriter(RESID_POST.hook_name(layer), partial(_nudged, mask, nudges[place]))
            for place, layer in enumerate(layers)
        ]
        with prefix.resumed(changes, variants=count) as final:
            summed = final.residual[:, mask[0, prefix.column :].to(final.residual.device)].float().sum(1).cpu()
            for outputs in torch.arange(width).split(count):
                asked = summed[torch.arange(len(outputs)), outputs].sum()
                (gradient,) = torch.autograd.grad(asked, nudges, retain_graph=True)
                found.append(gradient[:, : len(outputs), 0].mT / mask.sum())
                advance(len(outputs))
    return torch.cat(found, dim=2)


def _nudged(
    mask: Bool[Tensor, "1 pos"], nudge: Float[Tensor, "variant 1 d_model"], x: Tensor, columns: slice
) -> Tensor:
    return x + (nudge * mask[:, columns, None]).to(x)
