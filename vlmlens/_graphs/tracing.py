"""`attribution_graph`: nodes are chosen by a gradient, and then ablated for real."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens._activations.promoted import promoted_words
from vlmlens._conversion import integer
from vlmlens._edits.changes import Edit
from vlmlens._engine.gradients import Gradients, check_has_a_gradient, check_has_one_scale, gradients
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._graphs.edges import edges_among
from vlmlens._graphs.graph import AttributionGraph
from vlmlens._graphs.nodes import Neurons, Node, units_by_layer
from vlmlens._inputs.selectors import Where
from vlmlens._metrics.metrics import MetricLike
from vlmlens._metrics.pairs import Rows
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity
from vlmlens._model.memory import check_fits
from vlmlens._model.methods import method
from vlmlens._model.overflow import NonFiniteError

_OPPOSING_SHARE = 0.1  # of `size`: so many more nodes are those that work against the metric most
_PRUNED_SIZES = (10, 30)
_RANDOM_DRAWS = 5
_N_WORDS = 3


@method
def attribution_graph(
    model: HookedVLM,
    inputs: Rows,
    *,
    metric: MetricLike | None = None,
    transcoders: Any = None,
    size: int = 100,
    where: Where | None = None,
    seed: int = 0,
    memory: int | None = None,
) -> AttributionGraph:
    """Find the units that lead to one row's answer, and the direct effects among them. `graph_page` draws it.

    A node is one MLP neuron at one token, or one expert in a layer of experts. Edits that are open on the model apply.

    Args:
        model: The model. Raw hooks are refused, as in a sweep.
        inputs: One row, or one pair.
        metric: Such as `logit_diff("red", "blue")`.
        transcoders: sae-lens transcoders. In their layers, nodes are their features.
        size: How many nodes that support the metric to keep. A tenth as many that work against it are kept too.
        where: The tokens at which nodes may lie. By default, those from the first picture on, or all but the first.
            The units before them make attention sinks, which every answer needs alike.
        seed: Fixes the random nodes of the control.
        memory: Bytes to spend on activations.
    """
    job = Job.of(model, inputs, metric=metric, memory=memory).encoded
    if len(job) != 1:
        raise ValueError(f"A graph explains one answer, and these are {len(job)} rows. Pass `inputs[0]`.")
    check_has_a_gradient(job, "An attribution graph")
    check_has_one_scale(model, job.metric)
    if model.board.first_drop is not None:
        raise ValueError("A graph cannot be traced while tokens are dropped.")
    layers = units_by_layer(model, transcoders)
    width = job.inputs.shape[1]
    n_entries = width * sum(
        torch.tensor(each.written.kind.shape(model.cfg, layer=each.layer)).prod() for each in layers
    )
    check_fits(12 * int(n_entries), torch.device("cpu"), "Scoring every unit at every token", "Use a smaller picture.")
    found = gradients(job, [each.written for each in layers], values=[each.read for each in layers])
    if not found.metric.isfinite().all():
        raise NonFiniteError(f"{job.metric} is not finite on this row, so it has no graph.")
    is_image = job.base.image_index[0] >= 0
    is_usual = is_image.cumsum(0) > 0 if is_image.any() else torch.arange(len(is_image)) > 0
    is_allowed = is_usual if where is None else job.base.select(where)[0]
    nodes, estimates = _strongest(found, layers, is_allowed, integer(size, "`size`", minimum=1))

    def without(chosen: Sequence[Node]) -> Edit:
        columns = torch.arange(job.base.shape[1])
        return sum((layers[layer].without(unit, columns == position) for layer, position, unit in chosen), Edit())

    effects = -score_edits(job, [without([node]) for node in nodes]).by_edit[0]
    order = effects.argsort(descending=True, stable=True)
    nodes, estimates, effects = [nodes[place] for place in order], estimates[order], effects[order]
    n_supporting = max(1, int((estimates > 0).sum()))
    counts = [*(count for count in _PRUNED_SIZES if count < n_supporting), n_supporting]
    rng = torch.Generator().manual_seed(integer(seed, "The seed"))
    controls = [
        [_another(found, layers, node, nodes, rng) for node in nodes[:n_supporting]] for _ in range(_RANDOM_DRAWS)
    ]
    lost = -score_edits(job, list(map(without, [*(nodes[:count] for count in counts), *controls]))).by_edit[0]

    states = [found.values[layers[layer].read][0, position] for layer, position, _ in nodes]
    own = [(layers[node.layer], x, node.unit) for node, x in zip(nodes, states, strict=True)]
    directions = torch.stack([units.direction(model, x, unit).float().cpu() for units, x, unit in own])
    return AttributionGraph(
        nodes=torch.tensor(nodes),
        kinds=[units.name for units, *_ in own],
        activations=torch.stack([units.activations(x[None])[0, unit] for units, x, unit in own]).detach(),
        estimates=estimates,
        effects=effects,
        words=promoted_words(model, directions, _N_WORDS),
        edges=edges_among(job, layers, nodes),
        baseline=float(found.metric),
        lost=dict(zip(counts, lost.tolist(), strict=False)),
        lost_by_chance=lost[len(counts) :],
        explained=job.metric.name,
        inputs=job.base.extended(job.reading.continuation or [[]]),
        identity=ModelIdentity.of(model),
    )


@torch.no_grad()
def _strongest(
    found: Gradients, layers: Sequence[Neurons], is_allowed: Tensor, size: int
) -> tuple[list[Node], Float[Tensor, " node"]]:
    chosen: dict[int, list[tuple[float, Node]]] = {1: [], -1: []}
    for units in layers:
        estimates = units.effects(found.values[units.read][0], found.at[units.written][0])[: len(is_allowed)]
        for sign, best in chosen.items():
            top = (sign * estimates * is_allowed[:, None]).flatten().topk(min(size, estimates.numel()))
            pairs = zip(top.values.tolist(), top.indices.tolist(), strict=True)
            best += [
                (value, Node(units.layer, *divmod(place, estimates.shape[1]))) for value, place in pairs if value > 0
            ]
    counts = {1: size, -1: int(_OPPOSING_SHARE * size)}
    kept = [
        (node, sign * value) for sign in chosen for value, node in sorted(chosen[sign], reverse=True)[: counts[sign]]
    ]
    if not kept:
        raise ValueError("No unit at these tokens has any effect on the metric.")
    return [node for node, _ in kept], torch.tensor([value for _, value in kept])


def _another(
    found: Gradients, layers: Sequence[Neurons], node: Node, taken: Sequence[Node], rng: torch.Generator
) -> Node:
    """A random unit that is active at the same layer and token, and outside the graph if there is any such."""
    units = layers[node.layer]
    weights = 1e-12 + (units.activations(found.values[units.read][0, node.position, None])[0] != 0).double()
    weights[[each.unit for each in taken if each[:2] == node[:2]]] *= 1e-18
    return node._replace(unit=int(torch.multinomial(weights, 1, generator=rng)))
