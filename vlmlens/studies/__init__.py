"""The studies of any task, and of any annotated photographs."""

from vlmlens.studies.discover import discover
from vlmlens.studies.discovery import Discovery
from vlmlens.studies.hallucination import hallucination
from vlmlens.studies.lenses import lenses
from vlmlens.studies.saliency import saliency

__all__ = ["Discovery", "discover", "hallucination", "lenses", "saliency"]
