"""How often each condition gives each outcome, with intervals, as a table and as bars."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from vlmlens.analysis import Interval, paired_change, proportion
from vlmlens.plots import bars
from vlmlens.runs._result import Table
from vlmlens.tasks import Condition

# The smallest effects that would matter: a change in a rate, and a change in logits.
LEAST_RATE, LEAST_LOGITS = 0.1, 0.25
Judge = Callable[[str, Any], bool]  # whether what the model wrote in a trial is some outcome
Rates = dict[Condition, dict[str, Interval]]  # by condition, and then by outcome


def groups_of(keys: Iterable[Hashable]) -> list[int]:
    """A number for each distinct key."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def picture_groups(trials: Sequence[Any]) -> list[int]:
    """Trials that show the same `scene` are not independent, so intervals treat them as one cluster."""
    return groups_of(trial.scene for trial in trials)


def rate(texts: Sequence[str], trials: Sequence[Any], judge: Judge) -> Interval:
    """The share of trials whose text the judge accepts."""
    hits = [judge(text, trial) for text, trial in zip(texts, trials, strict=True)]
    return proportion(hits, groups=picture_groups(trials))


def rates(
    texts: Mapping[Any, Sequence[str]],
    conditions: Iterable[Condition],
    trials: Sequence[Any],
    judges: Mapping[str, Judge],
) -> Rates:
    return {
        condition: {outcome: rate(texts[condition], trials, judge) for outcome, judge in judges.items()}
        for condition in conditions
    }


def gain(texts: Sequence[str], before: Sequence[str], trials: Sequence[Any], judge: Judge) -> Interval:
    """The change in `rate` from `before`, paired by trial."""
    after, earlier = (list(map(judge, written, trials)) for written in (texts, before))
    return paired_change(after, earlier, groups=picture_groups(trials))


def rate_table(found: Mapping[Any, Mapping[str, Interval]]) -> Table:
    return [{"condition": str(condition), **outcomes} for condition, outcomes in found.items()]


def rate_bars(table: Table, outcome: str, title: str) -> go.Figure:
    """One rate from a stored table, with a cluster of bars for each group of conditions."""
    return condition_bars(table, outcome, title).update_yaxes(range=[0, 1.02])


def condition_bars(table: Table, column: str, title: str) -> go.Figure:
    clusters: dict[str, dict[str, Interval]] = {}
    for row in table:
        group, _, treatment = row["condition"].rpartition(": ")
        clusters.setdefault(group or " ", {})[treatment] = row[column]
    return bars(clusters, y_title=column, title=title)


def inability(right: Interval, *guesses: float | Interval) -> str | None:
    """A caution, unless the model is surely right more often than by each of these ways of guessing."""
    chance = max(float(guess.mean if isinstance(guess, Interval) else guess) for guess in guesses)
    if right.low > chance:
        return None
    verdict = "The model cannot do this task" if right.mean <= chance else "The model may not be able to do this task"
    return f"{verdict}: it is right in {right} of trials, where a guess gets {chance:.2f}. So no claim can be judged."
