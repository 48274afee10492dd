"""What studies are made of: scenes, annotated photographs, judges of answers, controls, and the `Lab`."""

from vlmlens.tasks.controls import Condition, Treatment, controlled
from vlmlens.tasks.lab import Lab
from vlmlens.tasks.scenes import Item, Scene
from vlmlens.tasks.seeds import generator

__all__ = ["Condition", "Item", "Lab", "Scene", "Treatment", "controlled", "generator"]
