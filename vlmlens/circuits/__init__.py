"""Circuit discovery: finding the few heads, neurons or edges that carry an answer, and testing them."""

from vlmlens._activations.wiring import Edge, Node
from vlmlens._inputs.prompt_regions import Region
from vlmlens._metrics.pairs import Pairs
from vlmlens._results.circuit import Circuit
from vlmlens._results.faithfulness import Faithfulness
from vlmlens.circuits._flow import Flow, Route, trace_flow
from vlmlens.circuits._ranking import rank_units
from vlmlens.circuits._testing import Agreement, check_estimates, faithfulness

__all__ = [
    "Agreement",
    "Circuit",
    "Edge",
    "Faithfulness",
    "Flow",
    "Node",
    "Pairs",
    "Region",
    "Route",
    "check_estimates",
    "faithfulness",
    "rank_units",
    "trace_flow",
]
