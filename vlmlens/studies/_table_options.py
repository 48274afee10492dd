"""The options that the studies of a table share."""

from collections.abc import Mapping
from typing import Any

from vlmlens import Task
from vlmlens._conversion import listed
from vlmlens.runs import Run
from vlmlens.tasks import generator

_OF_READING = ("columns", "folder", "instruction")


def with_the_table_read(arguments: dict[str, Any]) -> dict[str, Any]:
    task = Task.of(arguments["task"], **{name: arguments.get(name) for name in _OF_READING})
    if only := arguments.get("only"):
        task = task.only(
            only if isinstance(only, Mapping) else dict(entry.partition("=")[::2] for entry in listed(only))
        )
    return arguments | dict.fromkeys([*_OF_READING, "only"]) | {"task": task}


def sampled(task: Task, run: Run) -> Task:
    """More trials go on from fewer."""
    return task[sorted(generator(run.seed, "rows", 0).permutation(len(task))[: run.trials])]
