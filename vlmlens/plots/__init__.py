"""Data in, plotly figure out."""

from vlmlens.plots.charts import bars, curves, scatter
from vlmlens.plots.graphs import circuit_graph
from vlmlens.plots.maps import head_map, stage_map, sweep_map
from vlmlens.plots.overlays import lens_overlay, overlay, saliency_overlay

__all__ = [
    "bars",
    "circuit_graph",
    "curves",
    "head_map",
    "lens_overlay",
    "overlay",
    "saliency_overlay",
    "scatter",
    "stage_map",
    "sweep_map",
]
