"""An attribution graph as one offline page."""

from pathlib import PurePath

from vlmlens._conversion import default_device_set_aside
from vlmlens._explorer.packing import floats, prompt_parts, views_of
from vlmlens._graphs.graph import AttributionGraph
from vlmlens.plots._page import Page, rendered


@default_device_set_aside
def graph_page(graph: AttributionGraph) -> Page:
    """The nodes by layer and token. A chosen one shows its sources, the targets and the regions that drive it."""
    edges = graph.edges
    nodes = graph.frame().assign(words=graph.words)[
        ["layer", "position", "unit", "kind", "effect", "activation", "words"]
    ]
    data = {
        "model": PurePath(graph.identity.name).name,
        "explained": graph.explained,
        "baseline": graph.baseline,
        "lost": [{"count": count, "lost": lost} for count, lost in graph.lost.items()],
        "lostByChance": graph.lost_by_chance.tolist(),
        "width": graph.inputs.shape[1],
        "views": views_of(graph.inputs),
        "prompt": prompt_parts(graph.inputs),
        "nodes": nodes.to_dict("records"),
        "fromNodes": floats(edges.nodes),
        "fromTokens": floats(edges.tokens),
        "fromPositions": floats(graph.by_position),
        "input": edges.input.tolist(),
        "pruned": edges.pruned.sum(1).tolist(),
        "errors": edges.errors.sum(1).tolist(),
        "biases": edges.biases.tolist(),
    }
    return rendered("vlmlens._explorer", "assets", "graph.html", "What led to this answer?", data=data)
