"""Registers: patches whose states in the tower are far longer than the rest, and which draw its attention."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmlens._conversion import number
from vlmlens._engine.evaluation import watch
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._measurement import Measurement
from vlmlens._model.forward import Segment, Watcher
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import TOWER_PATTERN, TOWER_RESID_POST
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.methods import method
from vlmlens.analysis._intervals import Interval, bootstrap

_MOST_PATCHES = 4096  # whose pattern is looked at


@dataclass(frozen=True, eq=False, repr=False)
class Registers(Measurement):
    """What `find_registers` returns."""

    lengths: Float[Tensor, "row layer patch"]
    """Of each patch's state after each of the tower's layers, as a multiple of the row's median there."""
    ratio: float
    attention: Float[Tensor, "row layer"]
    """The share of a layer's attention that goes to the row's registers. NaN for a row of over 4,096 patches."""
    inputs: Inputs

    @property
    def mask(self) -> Bool[Tensor, "row patch"]:
        """The patches that are registers in any layer. It serves as a selector in the tower."""
        return (self.lengths > self.ratio).any(1)

    def frame(self) -> pd.DataFrame:
        """One line for each register, with its box, the `layer` in which it becomes one, and its greatest `length`."""
        rows, patches = self.mask.nonzero().T.numpy()
        lengths = self.lengths.mT[self.mask]
        corners = dict(zip(("x0", "y0", "x1", "y1"), self.inputs.patch_boxes[self.mask].T.numpy(), strict=True))
        layers = (lengths > self.ratio).byte().argmax(1).numpy()
        return pd.DataFrame(
            {"row": rows, "patch": patches, **corners, "layer": layers, "length": lengths.amax(1).numpy()}
        )

    def _estimates(self) -> dict[str, Interval]:
        by_name = {
            "registers in a row": (self.lengths > self.ratio).sum(2).float(),
            "attention to them": self.attention,
        }
        axes = {"layer": range(self.lengths.shape[1])}
        return {name: bootstrap(x, groups=self.inputs.groups).labelled(axes) for name, x in by_name.items()}


@method
def find_registers(model: HookedVLM, inputs: Inputs, *, ratio: float = 5, memory: int | None = None) -> Registers:
    """Find the tower's registers (Darcet et al., 2024): patches whose state is `ratio` times as long as the median."""
    if not (model.cfg.n_vision_layers and all(row.pictures for row in inputs.rows)):
        raise ValueError("Registers are found in a tower's layers, so the model needs those and every row a picture.")
    ratio = number(ratio, "`ratio`")
    job = Job.of(model, inputs._unencoded(), metric=NO_METRIC, memory=memory, needs_tower=True)
    lengths, attention = zip(*job.map(partial(_in_row, ratio), 1, "Finding registers"), strict=True)
    return Registers(
        left_padded([x.T for x in lengths], 0).mT,
        ratio,
        torch.stack(attention),
        inputs,
        identity=ModelIdentity.of(model),
    )


def _in_row(ratio: float, part: Job) -> tuple[Float[Tensor, "layer patch"], Float[Tensor, " layer"]]:
    n_patches = part.base.patch_boxes.shape[1]
    lengths, received = torch.full((2, part.model.cfg.n_vision_layers, n_patches), torch.nan)

    def measure(layer: int, x: Tensor) -> Tensor:
        if x.ndim == 4:
            received[layer] = x[0].mean((0, 1)).cpu()
        else:
            lengths[layer] = x[0].float().norm(dim=-1).cpu()
        return x

    kinds = [TOWER_RESID_POST, TOWER_PATTERN] if n_patches <= _MOST_PATCHES else [TOWER_RESID_POST]
    watchers = [
        Watcher(kind.hook_name(layer), partial(measure, layer)) for kind in kinds for layer in range(len(lengths))
    ]
    watch(part, watchers, Segment(stop_layer=0))
    lengths = lengths / lengths.median(1, keepdim=True).values
    return lengths, (received * (lengths > ratio).any(0)).sum(1)
