"""Studies and their results: the register, resuming, sharding and reports."""

from vlmlens.runs.result import Report, Result, example
from vlmlens.runs.run import Run
from vlmlens.runs.study import NotApplicableError, Options, register_study

__all__ = ["NotApplicableError", "Options", "Report", "Result", "Run", "example", "register_study"]
