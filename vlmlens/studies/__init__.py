"""The studies of any task, and of any annotated photographs."""

from vlmlens.studies._discover import discover
from vlmlens.studies._discovery import Discovery
from vlmlens.studies._evaluate import evaluate
from vlmlens.studies._hallucination import hallucination
from vlmlens.studies._lenses import lenses
from vlmlens.studies._saliency import saliency

__all__ = ["Discovery", "discover", "evaluate", "hallucination", "lenses", "saliency"]
