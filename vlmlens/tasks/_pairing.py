"""From a task's right rows to `Pairs`, in two halves that share no picture."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from string import ascii_lowercase
from typing import Any

import pandas as pd
import torch

from vlmlens._conversion import default_device_set_aside, quoted
from vlmlens._engine.evaluation import evaluate
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.prompt_regions import Region
from vlmlens._inputs.rows import Picture, shared_length
from vlmlens._measurement import Measurement
from vlmlens._metrics.pairs import Pairs
from vlmlens._model.hooked import HookedVLM
from vlmlens._work.progress import progress
from vlmlens.analysis._intervals import Interval, proportion
from vlmlens.tasks._counterfactuals import (
    Counterfactual,
    Proposal,
    SourceRule,
    origin,
    propose,
    source_lead_in,
    source_of,
)
from vlmlens.tasks._scoring import TaskScore, score_task, with_source_replies
from vlmlens.tasks._task import Task
from vlmlens.tasks._wording import answer_key

_FEW_PICTURES = 10


@dataclass(frozen=True, eq=False, repr=False)
class Pairing(Measurement):
    """A task's pairs in two halves that share no picture. `pair_rows` makes one."""

    ranking: Pairs
    """For choosing, as by a sweep or `rank_units`."""
    held_out: Pairs
    """For testing what was chosen, as by `faithfulness`."""
    gap: float
    """The held-out pairs' mean lead in the base, less that in the source."""
    cautions: list[str]
    """What weakens these pairs, in sentences."""
    _rows: list[dict[str, Any]]

    @property
    def rules(self) -> dict[str, int]:
        """How many pairs each rule made."""
        return dict(Counter(row["rule"] for row in self._rows if row["rule"]))

    @property
    def left_out(self) -> dict[str, str]:
        """Why each other row was left out, by its place in the table."""
        return {row["place"]: row["left_out"] for row in self._rows if row["left_out"]}

    def frame(self) -> pd.DataFrame:
        """One line for each row: its `half`, `source`, `source_reply` and `rule`, or why it was `left_out`."""
        return pd.DataFrame(self._rows)

    def _estimates(self) -> dict[str, Interval]:
        fates = [row["half"] or row["left_out"] for row in self._rows]
        return {fate: proportion([each == fate for each in fates]) for fate in dict.fromkeys(fates)}

    def _heading(self) -> str:
        return "What became of the rows"

    def __repr__(self) -> str:
        return f"Pairing({len(self.ranking)} to rank by, {len(self.held_out)} held out, {len(self.left_out)} left out)"


PairsLike = Pairs | Pairing | Task


@default_device_set_aside
def pair_rows(score: TaskScore, *, pairs: int = 64, seed: int = 0, memory: int | None = None) -> Pairing:
    """Split the right rows by picture, give each a source within its half, and check that it changes the answer.

    Each half gets at most `pairs` pairs. With too few, the error shows what the model answered.
    """
    asker = origin(score).asker
    score = with_source_replies(score, origin(score), memory)
    proposal = propose(score, most=pairs, seed=seed)
    made = reduce(add, (_pair(score, each) for each in progress("Pairing", proposal.counterfactuals, unit="pair")))
    both = asker.encoded(made.base + made.source)
    made = replace(made, base=both[: len(made)], source=both[len(made) :])
    leads = torch.stack(
        [evaluate(asker.lab.model, side, made.metric, memory=memory) for side in (made.base, made.source)], dim=1
    )
    checked = proposal.checked(score, leads)
    ranking, held_out = (
        [proposal.counterfactuals.index(each) for each in checked.half(held_out=half)] for half in (False, True)
    )
    gap = float((leads[held_out, 0] - leads[held_out, 1]).mean())
    cautions = list(_cautions(score, checked, made[held_out]))
    return Pairing(made[ranking], made[held_out], gap, cautions, _fates(score, checked), identity=score.identity)


def as_pairs(model: HookedVLM, given: PairsLike, *, held_out: bool = False, memory: int | None) -> Pairs:
    """A task is scored and paired first. Of its two halves, a method that tests takes the held-out one."""
    if isinstance(given, Task):
        given = pair_rows(score_task(model, given, memory=memory), memory=memory)
    if isinstance(given, Pairing):
        given = given.held_out if held_out else given.ranking
    if not isinstance(given, Pairs):
        raise TypeError(f"This takes Pairs, what `pair_rows` returns, or a Task; not {quoted(given)}.")
    return given


def _pair(score: TaskScore, counterfactual: Counterfactual) -> Pairs:
    """Each prompt goes on with the model's own words, up to the token at which the two answers part."""
    task, asker, reader, *_ = origin(score)
    reply = score.replies[counterfactual.row]
    source, source_reply = source_of(score, counterfactual)
    rival = reader.rival_tokens(reply, source_reply, source.answer or source_reply.answer)
    shared = min(shared_length(reply.tokens, rival), len(reply.tokens) - 1, len(rival) - 1)

    base_row = asker.row(task.examples[counterfactual.row])
    source_row = asker.source_row(source, base_row)
    if base_row.object is None or not len(base_row.object.tokens):  # the picture then counts as a whole
        source_row = replace(source_row, object=None)
    base_row, source_row = (row._with_pictures(Picture.without_pixels) for row in (base_row, source_row))
    return Pairs.of(
        Inputs.of([base_row.prefilled(reply.lead_in + rival[:shared])]),
        Inputs.of([source_row.prefilled(source_lead_in(score, counterfactual) + rival[:shared])]),
        reply.tokens[shared],
        rival[shared],
        numbers=[counterfactual.row],
    )


def _fates(score: TaskScore, proposal: Proposal) -> list[dict[str, Any]]:
    examples = origin(score).task.examples
    rows: list[dict[str, Any]] = [
        {"place": example.place} | dict.fromkeys(["half", "source", "source_reply", "rule", "left_out"])
        for example in examples
    ]
    for row, reason in proposal.left_out.items():
        rows[row]["left_out"] = str(reason)
    for each in proposal.counterfactuals:
        source, reply = source_of(score, each)
        half = "held out" if each.is_held_out else "ranking"
        rows[each.row] |= {"half": half, "source": source.place, "source_reply": reply.text, "rule": str(each.rule)}
    return rows


def _cautions(score: TaskScore, proposal: Proposal, held_out: Pairs) -> Iterator[str]:
    pairs = proposal.counterfactuals
    examples = origin(score).task.examples
    has_pictures = any(example.is_visual for example in examples)
    known = {answer_key(answer) for example in origin(score).task._asked for answer in example.answers}
    known |= {letter for example in examples for letter in ascii_lowercase[: len(example.choices)]}
    if (n_pictures := proposal.n_groups(score, held_out=True)) < _FEW_PICTURES:
        yield f"Only {n_pictures} different {'pictures' if has_pictures else 'prompts'} were held out, which is few."
    if len(held_out) > 1 and len(set(held_out.source.groups)) == 1 and has_pictures:
        yield "Every held-out pair has the same source picture, so the findings hold for that source alone."
    if has_pictures and (count := sum(each.rule == SourceRule.ANY for each in pairs)):
        yield f"In {count} pair(s) both the picture and the question differ. Source columns would give closer pairs."
    if count := sum(source_of(score, each)[1].answer not in known for each in pairs):
        yield f"{count} source(s) gave no answer from the table, and may only be worded otherwise. Add source_answer."
    if count := sum(source_lead_in(score, each)[-1:] != score.replies[each.row].lead_in[-1:] for each in pairs):
        yield f"In {count} pair(s) the model leads up to the two answers with different words. A prefill prevents that."
    if held_out.select(Region.WHOLE_PICTURE).any() and all(example.box for example in examples):
        yield "The model has no tokens for some boxes' places, so those pictures count as a whole."
