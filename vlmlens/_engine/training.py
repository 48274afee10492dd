"""The training loop: seeded gradient ascent with Adam, on a few tensors and never on the model's weights."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._conversion import integer, number
from vlmlens._model.overflow import NonFiniteError
from vlmlens._model.running import check_can_differentiate
from vlmlens._work.progress import progress
from vlmlens._work.sharing import from_each_process

# A part opens a run and yields its share of a batch's objective, which is differentiated while the run is open.
Part = Callable[[], AbstractContextManager[Float[Tensor, ""]]]
Batch = Sequence[Part]


@dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float
    batch_size: int
    seed: int

    @classmethod
    def of(cls, steps: int, learning_rate: float, batch_size: int, seed: int) -> Self:
        check_can_differentiate("Learning")
        rate = number(learning_rate, "`learning_rate`")
        if not 0 < rate < math.inf:
            raise ValueError(f"`learning_rate` is above 0, not {rate}.")
        return cls(
            integer(steps, "`steps`", minimum=1),
            rate,
            integer(batch_size, "`batch_size`", minimum=1),
            integer(seed, "The seed", minimum=0),
        )

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def batches_of(self, count: int) -> list[list[int]]:
        """`range(count)` shuffled, in batches of nearly equal size."""
        order = torch.randperm(count, generator=self.generator())
        return [batch.tolist() for batch in order.tensor_split(math.ceil(count / self.batch_size))]


def ascend(
    parameters: Sequence[Tensor],
    batches: Sequence[Batch],
    schedule: Schedule,
    *,
    doing: str,
    constrain: Callable[[Tensor], Tensor] = lambda parameter: parameter,
) -> None:
    """Raise the batches' objective by changing `parameters` in place. After each step they pass through `constrain`.

    Every parameter is a set of vectors. The learning rate is about how far each vector moves in one step, whatever its
    width, and it falls to zero along a cosine.
    """
    groups = [{"params": [x], "lr": schedule.learning_rate / math.sqrt(x.shape[-1])} for x in parameters]
    optimiser = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12, maximize=True)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, schedule.steps)
    generator = schedule.generator()
    waiting: list[int] = []
    for step in (bar := progress(doing, range(schedule.steps), unit="step")):
        waiting = waiting or torch.randperm(len(batches), generator=generator).tolist()
        objective = _differentiate(batches[waiting.pop()], parameters)
        if not math.isfinite(objective) or not all(x.grad is not None and x.grad.isfinite().all() for x in parameters):
            raise NonFiniteError(f"{doing} met NaN or infinity at step {step}. Try float32 or bfloat16.")
        optimiser.step()
        decay.step()
        with torch.no_grad():
            for parameter in parameters:
                parameter.copy_(constrain(parameter))
        bar.set_postfix(objective=f"{objective:.3g}", refresh=False)


def _differentiate(batch: Batch, parameters: Sequence[Tensor]) -> float:
    """A batch holds this process's parts alone, so every process's gradients are added up."""

    def own_sums() -> tuple[float, list[Tensor]]:
        total = 0.0
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        for part in batch:
            with torch.enable_grad(), part() as objective:
                for so_far, more in zip(sums, torch.autograd.grad(objective, parameters), strict=True):
                    so_far += more
            total += float(objective.detach())
        return total, sums

    totals, sums = zip(*from_each_process(own_sums), strict=True)
    for parameter, terms in zip(parameters, zip(*sums, strict=True), strict=True):
        parameter.grad = reduce(torch.add, terms).to(parameter.device)
    return sum(totals)
