"""The studies of any task."""

from vlmlens.studies.discover import discover
from vlmlens.studies.discovery import Discovery

__all__ = ["Discovery", "discover"]
