"""The result of `attribution_graph`."""

from dataclasses import dataclass

import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from vlmlens._graphs.edges import Edges
from vlmlens._inputs.batch import Inputs
from vlmlens._measurement import Measurement, token_frame


@dataclass(frozen=True, eq=False, repr=False)
class AttributionGraph(Measurement):
    """Some units, each at one token, and their direct effects on one another. The strongest node comes first."""

    nodes: Int[Tensor, "node 3"]
    """Each one's layer, position and unit."""
    kinds: list[str]
    """For each, "neuron", "expert" or "feature"."""
    activations: Float[Tensor, " node"]
    estimates: Float[Tensor, " node"]
    """Activation times gradient, by which the nodes were chosen."""
    effects: Float[Tensor, " node"]
    """What the metric really loses without each."""
    words: list[list[str]]
    """The tokens that each promotes directly, if any stand out from chance."""
    edges: Edges
    baseline: float
    """The metric with nothing ablated."""
    lost: dict[int, float]
    """By a number of nodes: what the metric really loses when so many of the strongest are ablated together."""
    lost_by_chance: Float[Tensor, " draw"]
    """The same as for the largest of those numbers, with other active units at the same layers and tokens."""
    explained: str
    inputs: Inputs
    """With any tokens that the metric reads after the prompt."""

    def frame(self) -> pd.DataFrame:
        """One line for each node, with its `layer`, `position`, `unit` and `effect`."""
        table = pd.DataFrame(self.nodes.numpy(), columns=["layer", "position", "unit"]).assign(
            effect=self.effects.numpy(),
            estimate=self.estimates.numpy(),
            activation=self.activations.numpy(),
            kind=self.kinds,
            words=["|".join(words) for words in self.words],
        )
        return table.merge(token_frame(self.inputs).drop(columns="row"), on="position", how="left")

    def edge_frame(self) -> pd.DataFrame:
        """One line for each edge, with its `weight`. Nodes go by their lines in `frame`, and the metric is -1."""
        targets, sources = self.edges.nodes.nonzero().T
        weights = self.edges.nodes[targets, sources]
        targets = targets.masked_fill(targets == len(self.nodes), -1)
        return pd.DataFrame({"source": sources.numpy(), "target": targets.numpy(), "weight": weights.numpy()})

    @property
    def by_position(self) -> Float[Tensor, "target pos"]:
        """What each target gets from each token: from its embedding, and from all that MLPs wrote there."""
        return (self.edges.tokens + self.edges.pruned + self.edges.errors).index_add(
            1, self.nodes[:, 1], self.edges.nodes
        )

    def __repr__(self) -> str:
        losses = ", ".join(f"the strongest {count} lose {lost:.3g}" for count, lost in self.lost.items())
        chance = f"random nodes lose {self.lost_by_chance.min():.2g} to {self.lost_by_chance.max():.2g}"
        return (
            f"AttributionGraph({len(self.nodes)} nodes for {self.explained}, which is {self.baseline:.3g}; ablated "
            f"together, {losses}; {chance})"
        )
