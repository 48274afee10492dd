"""Data in, plotly figure out."""

from vlmlens.plots.charts import bars, curves, scatter
from vlmlens.plots.features import feature_page
from vlmlens.plots.graphs import circuit_graph
from vlmlens.plots.maps import head_map, stage_map, sweep_map
from vlmlens.plots.overlays import lens_overlay, overlay, saliency_overlay
from vlmlens.plots.steering import steering_curves

__all__ = [
    "bars",
    "circuit_graph",
    "curves",
    "feature_page",
    "head_map",
    "lens_overlay",
    "overlay",
    "saliency_overlay",
    "scatter",
    "stage_map",
    "steering_curves",
    "sweep_map",
]
