"""Results on disk, resuming, sharding and reports."""

from vlmlens.runs.result import Result
from vlmlens.runs.study import NotApplicableError, Options

__all__ = ["NotApplicableError", "Options", "Result"]
