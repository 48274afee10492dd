"""Data in, plotly figure out."""

from vlmlens.plots._charts import bars, curves, scatter
from vlmlens.plots._features import feature_page
from vlmlens.plots._graphs import circuit_graph
from vlmlens.plots._maps import head_map, stage_map, sweep_map
from vlmlens.plots._overlays import lens_overlay, overlay, saliency_overlay
from vlmlens.plots._steering import steering_curves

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
