"""A user's own table, its judge and its pairs; drawn scenes; and the `Lab` and controls that studies use."""

from vlmlens._edits.controls import Condition, Treatment, controlled
from vlmlens._seeds import generator
from vlmlens.tasks._lab import Lab
from vlmlens.tasks._pairing import Pairing, pair_rows
from vlmlens.tasks._scenes import Item, Scene
from vlmlens.tasks._scoring import TaskScore, score_task
from vlmlens.tasks._task import Task

__all__ = [
    "Condition",
    "Item",
    "Lab",
    "Pairing",
    "Scene",
    "Task",
    "TaskScore",
    "Treatment",
    "controlled",
    "generator",
    "pair_rows",
    "score_task",
]
