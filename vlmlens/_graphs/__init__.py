"""Attribution graphs (Ameisen et al., 2025): which units, at which tokens, led to one answer.

`nodes.py` says what a node is in each kind of layer, `tracing.py` finds the nodes and their edges, and `graph.py` is
the result.
"""
