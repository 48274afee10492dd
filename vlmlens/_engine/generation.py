"""A grid of the user's own edits, judged by the text that the model writes under each."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from vlmlens._activations.budget import Budget, in_chunks
from vlmlens._activations.recording import can_pack, record
from vlmlens._conversion import default_device_set_aside
from vlmlens._edits.changes import Edit
from vlmlens._engine.plan import resumable_column
from vlmlens._engine.trunk import SharedPast, check_sweepable
from vlmlens._inputs.batch import Inputs
from vlmlens._model.decoder.span import Past
from vlmlens._model.forward import Pass
from vlmlens._model.generation import Ending, first_step, generate_tokens, greedy, with_room
from vlmlens._model.hooked import HookedVLM
from vlmlens._sweeps.grids import can_resume, first_changed_column

Label = TypeVar("Label", bound=Hashable)
Tokens = list[list[int]]  # by row


@default_device_set_aside
def generate_grid(
    model: HookedVLM,
    inputs: Inputs,
    edits: Mapping[Label, Edit],
    *,
    max_new_tokens: int = 32,
    stop: str | Sequence[str] = (),
    memory: int | None = None,
) -> dict[Label, list[str]]:
    """Each row's greedy text under each edit. All that comes before the first edited token is run once."""
    check_sweepable(model, inputs)
    ending = Ending.of(model, stop)
    written = token_grid(model, inputs, edits, max_new_tokens, ending, memory)
    return {label: list(map(ending.text, rows)) for label, rows in written.items()}


@torch.no_grad()
def token_grid(
    model: HookedVLM,
    inputs: Inputs,
    edits: Mapping[Label, Edit],
    max_new_tokens: int,
    ending: Ending,
    memory: int | None,
) -> dict[Label, Tokens]:
    """The ids behind `generate_grid`, with the one that ends a text."""
    if not edits:
        raise ValueError("There are no edits in the grid.")
    budget = Budget.of(model.cfg, memory)
    written: dict[Label, Tokens] = {label: [] for label in edits}
    with model.vision.assumed_unchanged():
        fetched = {label: edit.fetched(model, memory) for label, edit in edits.items()}
        encoded = inputs if all(edit.touches_tower for edit in fetched.values()) else model.encoded_if_possible(inputs)
        resumable = [label for label, edit in fetched.items() if can_resume(edit)]
        groups = [[label] for label in fetched if label not in resumable] + ([resumable] if resumable else [])
        with tqdm(total=len(inputs) * len(edits), desc="Generating", unit="text", delay=5, leave=False) as progress:
            for group in groups:
                group_edits = [fetched[label] for label in group]
                prompts = inputs if group_edits[0].touches_tower else encoded
                whole = with_room(model, prompts, max_new_tokens)

                def write(
                    rows: range, budget: Budget, edits: list[Edit] = group_edits, whole: Inputs = whole
                ) -> list[Tokens]:
                    found = _write(model, whole.chunk(rows), edits, ending, budget)
                    progress.update(len(rows) * len(edits))
                    return found

                for found in in_chunks(len(inputs), budget, partial(_rows_that_fit, whole), write):
                    for label, rows in zip(group, found, strict=True):
                        written[label] += rows
    return written


def written_tokens(model: HookedVLM, inputs: Inputs, max_new_tokens: int, memory: int | None) -> Tokens:
    """Each row's greedy answer under the open edits, as token ids and without the token that ends it."""
    ending = Ending.of(model, ())
    (written,) = token_grid(model, inputs, {None: Edit()}, max_new_tokens, ending, memory).values()
    return [[token for token in row if token not in ending.tokens] for row in written]


def _rows_that_fit(whole: Inputs, start: int, budget: Budget) -> int:
    a_row = whole.shape[1] * (2 * budget.past + budget.working) + budget.tower(whole) + 4 * budget.cfg.d_vocab
    return budget.count(a_row, share=0.5)


def _write(model: HookedVLM, whole: Inputs, edits: Sequence[Edit], ending: Ending, budget: Budget) -> list[Tokens]:
    """Generate for as many edits at once as fit, each as one variant of the rows. `whole` has room for new tokens."""
    prompt_width = whole.shape[1] - whole.rows[0].n_appended
    if not can_resume(edits[0]):
        with Pass(model, whole, changes=edits[0].compile(model, whole)) as run:
            embedded = run.embed()
            prompt = slice(0, prompt_width)
            pasts = [Past() for _ in model.blocks]
            step = replace(first_step(embedded, prompt, pasts), block_entries=budget.block_entries)
            return [generate_tokens(run, embedded, step, ending, choose=greedy)]

    first_changed = min(prompt_width - 1, *(first_changed_column(edit, whole) for edit in edits))
    start = resumable_column(model, whole, first_changed)
    with Pass(model, whole) as run:
        embedded = run.embed()
    past = SharedPast(model, torch.arange(start).expand(len(whole), -1))
    # An open edit's selector may need the room. Without one, the prompts alone are enough.
    recorded = whole.with_rows([row.as_given() for row in whole.rows]) if can_pack(model, []) else whole
    past.take(record(model, recorded, past.taps, budget), embedded)

    opening = (prompt_width - start) * budget.working + budget.attention(prompt_width - start, whole.shape[1])
    later_steps = 2 * (whole.shape[1] - start) * budget.past + budget.attention(1, whole.shape[1]) + budget.states
    size = budget.count(len(whole) * (opening + later_steps + 8 * budget.cfg.d_vocab), share=0.5)
    by_edit: list[Tokens] = []
    for first in range(0, len(edits), size):
        batch = edits[first : first + size]
        changes = [
            replace(change, variants=slice(variant, variant + 1))
            for variant, edit in enumerate(batch)
            for change in edit.compile(model, whole)
        ]
        step = first_step(embedded, slice(start, prompt_width), past.before(start), variants=len(batch))
        step = replace(step, block_entries=budget.block_entries)
        with Pass(model, whole, changes=changes) as run:
            written = generate_tokens(run, embedded, step, ending, choose=greedy)
        by_edit += [written[variant * len(whole) : (variant + 1) * len(whole)] for variant in range(len(batch))]
    return by_edit
