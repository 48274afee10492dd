"""A benchmark's score, by itself and under edits."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from vlmlens import Edit, HookedVLM, Task, score_task
from vlmlens._conversion import integer, listed
from vlmlens._edits.matching import Control, matched_control
from vlmlens._model.checksums import digest
from vlmlens._stimuli.mentions import Mentions, categories_for
from vlmlens.runs import Options, Result, Run, register_study
from vlmlens.studies._edits_file import Edits, EditsFile, checked_edits, read_edits
from vlmlens.studies._evaluation_report import Evaluated, control_of, figures, report
from vlmlens.studies._table_options import sampled, with_the_table_read
from vlmlens.tasks import Lab
from vlmlens.tasks._judge import OwnJudge

SCORE = "score"


def evaluate(
    model: HookedVLM | Lab,
    *,
    task: Any,
    folder: str | os.PathLike[str] | None = None,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    instruction: str | None = None,
    only: Sequence[str] | Mapping[str, Any] | None = None,
    rotate: int = 0,
    edits: str | os.PathLike[str] | Edits | None = None,
    judge: OwnJudge | None = None,
    by: Sequence[str] | None = None,
    synonyms: str | os.PathLike[str] | None = None,
    think: bool = False,
    max_new_tokens: int | None = None,
    longest_side: int | None = None,
    memory: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Score a model on a table of questions: as it is, with blank pictures, and under each edit.

    The model writes its most likely reply to every row, and one judge reads it. A reply that cannot be read earns no
    credit, and is also counted by itself. Changes are paired by row, and rows that share a picture count as one.

    Each edit stands beside a control of the same size: other heads, neurons, tokens or layers, or a random direction.
    The control is drawn once, from the seed, so the intervals do not allow for the luck of that draw.

    Args:
        model: The model, or a `Lab`.
        task: A `Task`, or a table that `Task.of` reads. `trials` takes that many of its rows at random.
        folder: As for `Task.of`.
        columns: As for `Task.of`.
        instruction: As for `Task.of`.
        only: Keep the rows with these values, such as `["split=test"]`.
        rotate: Move each row's choices down by so many places.
        edits: Edits by name, or a Python file that defines them as `edits`. A pair is an edit and its own control.
        judge: As for `score_task`. The file of edits may define it too.
        by: The columns by which to break the scores down. By default, each that has 2 to 12 values.
        synonyms: For CHAIR, a file whose lines each have a category and then its other words, with commas between.
        think: Let a reasoning model think before it answers.
        max_new_tokens: As for `score_task`.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    given = {"task": task, "folder": folder, "columns": columns, "instruction": instruction, "only": only, "by": by}
    task = _before_loading(given)["task"].rotated(rotate)
    lab = Lab.of(model, options)
    if think:
        lab = copy.copy(lab)
        lab.model = lab.model.thinking()
    if isinstance(edits, str | os.PathLike):
        named, known_as = read_edits(Path(edits).expanduser(), lab.model), digest(Path(edits).expanduser().read_bytes())
    else:
        named = EditsFile(checked_edits(edits or {}), None)
        known_as = digest({name: repr(edit) for name, edit in named.edits.items()})
    if options.get("trials") is not None:
        options["trials"] = min(len(task), integer(options["trials"], "The number of trials", minimum=1))
    limits: dict[str, Any] = {"max_new_tokens": max_new_tokens, "longest_side": longest_side}
    budget = None if memory is None else integer(memory, "`memory`, in bytes,", minimum=1)
    with Run(
        STUDY, lab.model, options, trials=(len(task), len(task)), task=task.checksum, edits=known_as, **limits
    ) as run:
        mentions = Mentions(categories_for(name for each in task.examples for name in each.objects or ()), synonyms)
        task = sampled(task, run)
        scored, controls = _with_controls(lab.model, named.edits, task, run.seed)
        with run.resumable():
            score = score_task(lab, task, edits=scored, judge=judge or named.judge, memory=budget, **limits)
        evaluated = Evaluated(task, score, controls, None if by is None else listed(by), mentions)
        return run.finish(report(evaluated), beside={SCORE: score})


def _with_controls(
    model: HookedVLM, edits: Edits, task: Task, seed: int
) -> tuple[dict[str, Edit], dict[str, str | None]]:
    """Every edit to score, and in words what each named one is compared with."""
    scored: dict[str, Edit] = {}
    kinds: dict[str, str | None] = {}
    for name, edit in edits.items():
        if isinstance(edit, tuple):
            edit, own = edit
            control: Control | None = Control(own, "your own control")
        else:
            first = replace(model.prepare(task[0]), total=len(task))
            control = matched_control(model, edit, first, seed)
        if control_of(name) in edits:
            raise ValueError(f"The name {control_of(name)!r} is kept for a control. Choose another.")
        scored |= {name: edit} | ({control_of(name): control.edit} if control else {})
        kinds[name] = control and control.kind
    return scored, kinds


def _before_loading(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = with_the_table_read(arguments)
    present = {column for example in arguments["task"].examples for column in example.columns}
    if unknown := set(listed(arguments.get("by") or [])) - present:
        raise ValueError(
            f"There is no column {min(unknown)!r} to break the scores down by; there are {sorted(present)}."
        )
    return arguments


STUDY = register_study(evaluate, title="A benchmark's score", figures=figures, before_loading=_before_loading)
