"""Studies and their results: the register, resuming, sharding and reports."""

from vlmlens.runs._claims import Claim, Verdict
from vlmlens.runs._result import Report, Result, example
from vlmlens.runs._run import Run
from vlmlens.runs._study import NotApplicableError, Options, register_study
from vlmlens.runs._suite import register_suite, run_suite

__all__ = [
    "Claim",
    "NotApplicableError",
    "Options",
    "Report",
    "Result",
    "Run",
    "Verdict",
    "example",
    "register_study",
    "register_suite",
    "run_suite",
]
