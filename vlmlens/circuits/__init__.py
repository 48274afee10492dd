"""Circuits: the few heads, neurons or edges that carry an answer.

`pairs.py` holds the prompts to compare, and `wiring.py` numbers the units. `attribution.py` scores every unit, which
gives a `Ranking`, and the top of a ranking is a `Circuit`. `patching.py` and `rewiring.py` turn a set of units into an
edit. `faithfulness.py` and `agreement.py` check a ranking with such edits. `flow.py` looks at whole regions instead.
"""

from vlmlens._activations.wiring import Edge, Node
from vlmlens.circuits._agreement import Agreement, check_estimates
from vlmlens.circuits._attribution import rank_units
from vlmlens.circuits._circuit import Circuit, Overlap, Ranking
from vlmlens.circuits._faithfulness import Faithfulness, faithfulness
from vlmlens.circuits._flow import Flow, Route, trace_flow
from vlmlens.circuits._pairs import Pairs, Region

__all__ = [
    "Agreement",
    "Circuit",
    "Edge",
    "Faithfulness",
    "Flow",
    "Node",
    "Overlap",
    "Pairs",
    "Ranking",
    "Region",
    "Route",
    "check_estimates",
    "faithfulness",
    "rank_units",
    "trace_flow",
]
