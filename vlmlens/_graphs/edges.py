"""The direct effects among some nodes, from one linearised run in which no gradient passes through an MLP."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._engine.gradients import Place, differentiable
from vlmlens._engine.job import Job
from vlmlens._engine.linear_run import LinearRun, linear_run
from vlmlens._graphs.nodes import Experts, Neurons, Node
from vlmlens._model.hooks.register import BY_NAME, DEEPSTACK, EMBED, MLP_INPUT, PER_LAYER_OUT, SHARED_EXPERT_OUTPUT
from vlmlens._storage.values import storable
from vlmlens._work.progress import progress


@storable
class Edges(NamedTuple):
    """What each *target* gets directly. The targets are the nodes, and last the metric.

    A target's `input` is the stream that it reads, times its gradient there. With attention patterns and norm scales
    held fixed, that is the sum of `nodes`, `tokens`, `pruned`, `errors` and `biases`.
    """

    input: Float[Tensor, " target"]
    nodes: Float[Tensor, "target node"]
    tokens: Float[Tensor, "target pos"]
    """From each token's embedding. An image token is a region of the picture."""
    pruned: Float[Tensor, "target pos"]
    """From all the units at each token that are not in the graph."""
    errors: Float[Tensor, "target pos"]
    """From what no unit writes: a transcoder's error, a shared expert, or a per-layer input."""

    @property
    def biases(self) -> Float[Tensor, " target"]:
        """What is left, which comes from the model's biases and any open edits."""
        return self.input - sum(part.sum(1) for part in self[1:])


def edges_among(job: Job, layers: Sequence[Neurons], nodes: Sequence[Node]) -> Edges:
    model = job.model
    tokens = [Place(EMBED, 0), *(Place(DEEPSTACK, layer) for layer in range(model.decoder.n_deepstack))]
    written = {units.written: units for units in layers}
    beside = [Place(PER_LAYER_OUT, units.layer) for units in layers]
    beside += [Place(SHARED_EXPERT_OUTPUT, units.layer) for units in layers if isinstance(units, Experts)]
    beside = [place for place in beside if place.hook_name in model.hook_dict]
    streams = [Place(MLP_INPUT, units.layer) for units in layers] + [Place(BY_NAME["ln_final.normalized"], 0)]
    places = dict.fromkeys([*tokens, *beside, *written, *streams, *(units.read for units in layers)])
    positions = torch.tensor([node.position for node in nodes])
    nothing = torch.zeros(job.inputs.shape[1])

    def edges_into(target: Tensor, stream: Place) -> tuple[Tensor, ...]:
        found = run.gradients(target, partial(_effects, run, written))

        def total(places: Iterable[Place], parts: slice = slice(-1, None)) -> Tensor:
            return sum((found[place][:, parts].sum(1) for place in places if place in found), nothing)

        by_layer = [found.get(units.written) for units in layers]
        from_nodes = torch.tensor([0.0 if (own := by_layer[n]) is None else own[at, unit] for n, at, unit in nodes])
        from_units = total(written, slice(-1))
        pruned = from_units.index_add(0, positions, -from_nodes)
        return found[stream].sum(), from_nodes, total(tokens), pruned, total([*beside, *written]) - from_units

    with linear_run(job, places, held=[*beside, *written]) as run:
        rows = [
            edges_into(_live(run, layers[node.layer], node), streams[node.layer])
            for node in progress("Tracing edges", nodes, unit="node")
        ]
        rows.append(edges_into(differentiable(job.metric_from(run.stream))[0], streams[-1]))
    return Edges(*map(torch.stack, zip(*rows, strict=True)))


def _live(run: LinearRun, units: Neurons, node: Node) -> Tensor:
    """A node's activation, as a function of the stream."""
    return units.activations(run.live[units.read][0, node.position, None])[0, node.unit]


@torch.no_grad()
def _effects(
    run: LinearRun, written: dict[Place, Neurons], place: Place, gradient: Tensor
) -> Float[Tensor, "pos part"]:
    """Value times gradient at each token: first that of any units, and last that of the whole activation."""
    whole = (run.values[place][0].float() * gradient[0].float()).flatten(1).sum(1, keepdim=True)
    if place not in written:
        return whole.cpu()
    return torch.cat([written[place].effects(run.values[written[place].read][0], gradient[0]), whole], dim=1).cpu()
