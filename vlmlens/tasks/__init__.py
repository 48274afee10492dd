"""What studies are made of: a user's own tasks, scenes, annotated photographs, judges, controls, and the `Lab`."""

from vlmlens.tasks.controls import Condition, Treatment, controlled
from vlmlens.tasks.counterfactuals import Pairing, pair_rows
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.scenes import Item, Scene
from vlmlens.tasks.scoring import TaskScore, score_task
from vlmlens.tasks.seeds import generator
from vlmlens.tasks.task import Task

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
