"""Circuits: the few heads, neurons or edges that carry an answer.

`pairs.py` holds the prompts to compare, and `wiring.py` numbers the units. `attribution.py` scores every unit, which
gives a `Ranking`, and the top of a ranking is a `Circuit`. `patching.py` and `rewiring.py` turn a set of units into an
edit. `faithfulness.py` and `agreement.py` check a ranking with such edits. `flow.py` looks at whole regions instead.
"""

from vlmlens.circuits.agreement import Agreement, check_estimates
from vlmlens.circuits.attribution import rank_units
from vlmlens.circuits.circuit import Circuit, Overlap, Ranking
from vlmlens.circuits.faithfulness import Faithfulness, faithfulness
from vlmlens.circuits.flow import Flow, Route, trace_flow
from vlmlens.circuits.pairs import Pairs, Region
from vlmlens.circuits.wiring import Edge, Node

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
