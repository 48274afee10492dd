"""Generating under several edits, which share all that comes before the first edited token."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from vlmlens._activations.budget import Budget
from vlmlens._activations.packing import PackedBatch, packs_of
from vlmlens._activations.recording import can_pack, record, record_packed
from vlmlens._edits.changes import Edit
from vlmlens._edits.packed import over_packs
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._engine.plan import resumable_column
from vlmlens._engine.scoring import can_resume, first_changed_column
from vlmlens._engine.trunk import SharedPast
from vlmlens._inputs.batch import Inputs
from vlmlens._model.decoder.span import Embedded, Past
from vlmlens._model.forward import Pass
from vlmlens._model.generation import GREEDY, Ending, Sampling, first_step, generate_tokens, with_room
from vlmlens._model.hooked import HookedVLM

Label = TypeVar("Label", bound=Hashable)
Tokens = list[list[int]]  # by row
_NEAR = 16  # tokens


@torch.no_grad()
def generate(
    job: Job, edits: Mapping[Label, Edit], max_new_tokens: int, ending: Ending, sampling: Sampling = GREEDY
) -> dict[Label, Tokens]:
    """Each row's tokens under each edit, with the one that ends its text."""
    if not edits:
        raise ValueError("There are no edits in the grid.")
    model = job.model
    fetched = {label: edit._fetched(model, job.budget.bytes) for label, edit in edits.items()}
    resumable = [label for label, edit in fetched.items() if _can_share(job, edit)]
    groups = [[label] for label in fetched if label not in resumable] + ([resumable] if resumable else [])
    written: dict[Label, Tokens] = {}
    for group in groups:
        chosen = [fetched[label] for label in group]
        prompts = (job.base._unencoded() if job.pairs else job.base) if chosen[0]._touches_tower else job.encoded.base
        budget = job.budget.under([*model.edits, chosen[0]])
        rows = replace(job, base=with_room(model, prompts, max_new_tokens), budget=budget, needs_tower=True)
        parts = rows.map(partial(_write, chosen, ending, sampling), partial(_bytes_a_row, rows.base), "Generating")
        written |= {label: [row for part in parts for row in part[place]] for place, label in enumerate(group)}
    return {label: written[label] for label in edits}


def written_tokens(model: HookedVLM, inputs: Inputs, max_new_tokens: int, memory: int | None) -> Tokens:
    """Each row's greedy answer under the open edits, as token ids and without the token that ends it."""
    ending = Ending.of(model, ())
    job = Job.of(model, inputs, metric=NO_METRIC, memory=memory)
    (written,) = generate(job, {None: Edit()}, max_new_tokens, ending).values()
    return [[token for token in row if token not in ending.tokens] for row in written]


def _can_share(job: Job, edit: Edit) -> bool:
    """Whether it can begin from the unedited run's KV cache."""
    return can_resume(edit) and not job.budget.held and job.model.board.first_drop is None


def _bytes_a_row(whole: Inputs, budget: Budget) -> int:
    return whole.shape[1] * (2 * budget.past + budget.working) + budget.tower(whole) + 4 * budget.cfg.d_vocab


def _write(edits: Sequence[Edit], ending: Ending, sampling: Sampling, part: Job) -> list[Tokens]:
    """The rows have room for new tokens. Each edit reruns them from the first token that it changes."""
    model, whole, budget = part.model, part.base, part.budget
    prompt_width = whole.shape[1] - whole.rows[0].n_appended
    if not _can_share(part, edits[0]):
        with Pass(model, whole, changes=edits[0]._compile(model, whole)) as run:
            embedded = run.embed()
            prompt = slice(0, prompt_width)
            pasts = [Past() for _ in model.blocks]
            step = replace(first_step(embedded, prompt, pasts), block_entries=budget.block_entries)
            return [generate_tokens(run, embedded, step, ending, choose=sampling.for_rows(whole))]

    with Pass(model, whole) as run:
        embedded = run.embed()
    last = resumable_column(model, whole, prompt_width - 1)
    starts = [resumable_column(model, whole, min(last, first_changed_column(edit, whole))) for edit in edits]
    # An open edit's selector may need the room. Without one, the prompts alone are enough.
    is_packable = can_pack(model, [])
    prompts = whole._with_rows([row.as_given() for row in whole.rows]) if is_packable else whole
    packs = packs_of(prompts) if is_packable else []
    packed = PackedBatch.of(packs) if 0 < len(packs) < len(whole) else None
    written: dict[int, Tokens] = {}

    def past_before(column: int) -> SharedPast:
        return SharedPast(model, torch.arange(column).expand(len(whole), -1))

    # An edit of early tokens is cheaper run once for each picture than once for each of its questions.
    for place, edit in enumerate(edits):
        is_cheaper = sum(len(pack.row) for pack in packs) < len(whole) * (last - starts[place])
        if packed and is_cheaper and (laid := over_packs(edit, whole, packed)) is not None:
            past = past_before(last)
            if recording := record_packed(model, packed, laid._compile(model, packed.inputs), past.taps, budget):
                past.take(recording, embedded)
                (written[place],) = _resumed([edit], ending, sampling, part, embedded, past, last)
    if rest := [place for place in range(len(edits)) if place not in written]:
        past = past_before(max(starts[place] for place in rest))
        past.take(record(model, prompts, past.taps, budget, packs), embedded)
        while rest:  # edits that start within a few tokens of each other share their steps
            start = min(starts[place] for place in rest)
            places = [place for place in rest if starts[place] < start + _NEAR]
            found = _resumed([edits[place] for place in places], ending, sampling, part, embedded, past, start)
            written |= zip(places, found, strict=True)
            rest = [place for place in rest if place not in written]
    return [written[place] for place in range(len(edits))]


def _resumed(
    edits: Sequence[Edit],
    ending: Ending,
    sampling: Sampling,
    part: Job,
    embedded: Embedded,
    past: SharedPast,
    start: int,
) -> list[Tokens]:
    """Generate from the column `start`, for as many edits at once as fit, each as one variant of the rows."""
    model, whole, budget = part.model, part.base, part.budget
    prompt_width = whole.shape[1] - whole.rows[0].n_appended
    opening = (prompt_width - start) * budget.working + budget.attention(prompt_width - start, whole.shape[1])
    later_steps = 2 * (whole.shape[1] - start) * budget.past + budget.attention(1, whole.shape[1]) + budget.states
    size = budget.count(len(whole) * (opening + later_steps + 8 * budget.cfg.d_vocab), share=0.5)
    by_edit: list[Tokens] = []
    for first in range(0, len(edits), size):
        batch = edits[first : first + size]
        changes = [
            replace(change, variants=slice(variant, variant + 1))
            for variant, edit in enumerate(batch)
            for change in edit._compile(model, whole)
        ]
        step = first_step(embedded, slice(start, prompt_width), past.before(start), variants=len(batch))
        step = replace(step, block_entries=budget.block_entries)
        with Pass(model, whole, changes=changes) as run:
            written = generate_tokens(run, embedded, step, ending, choose=sampling.for_rows(whole))
        by_edit += [written[variant * len(whole) : (variant + 1) * len(whole)] for variant in range(len(batch))]
    return by_edit
