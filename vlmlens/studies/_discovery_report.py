"""The headline, tables and arrays of `discover`."""

from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

from vlmlens._activations.wiring import UnitKind
from vlmlens.circuits import Faithfulness, Ranking
from vlmlens.runs import Report
from vlmlens.runs._result import Table
from vlmlens.studies._discovery import Measured, ScoresOf
from vlmlens.studies._discovery_findings import findings
from vlmlens.tasks._counterfactuals import Reason

_TOP = 10
_ROWS_LISTED = 50


class CurveOf(NamedTuple):
    """Names a faithfulness curve's array."""

    kind: UnitKind
    is_random: bool

    def __str__(self) -> str:
        return f"{'random' if self.is_random else 'top'} {self.kind}"


def report(measured: Measured) -> Report:
    rankings = measured.rankings
    arrays: dict[Any, Any] = {ScoresOf(kind): rankings[kind].scores for kind in measured.curves}
    arrays |= measured.flow.patching
    arrays |= measured.flow.knock_out
    for kind, curve in measured.curves.items():
        arrays |= {CurveOf(kind, False): curve.circuit, CurveOf(kind, True): curve.random}
    tables = {f"Faithfulness of the {kind}": _curve_table(curve) for kind, curve in measured.curves.items()}
    tables |= {
        f"The top {kind}, and the lead lost in each region": _top_table(rankings[kind]) for kind in measured.curves
    }
    tables["Estimates against real patches"] = _agreement_table(measured)
    tables["What became of the rows"] = _fate_table(measured)
    tables[f"Rows that were left out (up to {_ROWS_LISTED})"] = _left_out_table(measured)
    examples = measured.score.task.examples
    pairs = [
        {
            "base": examples[each.row].place,
            "source": examples[each.row if each.partner is None else each.partner].place,
            "rule": each.rule,
            "held_out": each.is_held_out,
        }
        for each in measured.proposal.counterfactuals
    ]
    replies = {example.place: reply.text for example, reply in zip(examples, measured.score.replies, strict=True)}
    return Report(
        headline=_headline(measured),
        findings=list(findings(measured)),
        tables=tables,
        arrays=arrays,
        records={
            "wiring": asdict(rankings[UnitKind.HEADS].wiring),
            "window": measured.window,
            "replies": replies,
            "pairs": pairs,
        },
        examples=measured.examples,
    )


def _headline(measured: Measured) -> dict[str, Any]:
    score = measured.score
    heads = measured.rankings[UnitKind.HEADS]
    sizes = {kind: measured.smallest_faithful(kind) for kind in measured.curves}
    return {
        "rows": len(score.task),
        "rows_correct": sum(score.is_right),
        "accuracy": score.accuracy,
        "blank_accuracy": score.blank_accuracy,
        "pairs_ranked": len(measured.proposal.half(held_out=False)),
        "pairs_held_out": len(measured.proposal.half(held_out=True)),
        "top_heads": heads.top(min(len(heads), max(2 * _TOP, len(heads) // 10))).units,
        "faithfulness": {
            kind: {"share": curve.shares, "circuit": curve.circuit.mean, "random": curve.random.mean}
            for kind, curve in measured.curves.items()
        },
        "circuit_sizes": {
            kind: None if size is None else measured.curves[kind].counts[size] for kind, size in sizes.items()
        },
        "gap": measured.whole_gap,
        "gap_by_kind": {kind: curve.gap.mean for kind, curve in measured.curves.items()},
        "agreement": {kind: agreement.pearson for kind, agreement in measured.agreements.items()},
    }


def _curve_table(curve: Faithfulness) -> Table:
    return [
        {
            "share": f"{100 * share:g}%",
            "units": count,
            "circuit": curve.circuit[size],
            "random": curve.random[size],
            "difference": curve.advantage[size],
        }
        for size, (share, count) in enumerate(zip(curve.shares, curve.counts, strict=True))
    ]


def _top_table(ranking: Ranking) -> Table:
    return ranking.top(min(_TOP, len(ranking))).frame().to_dict("records")


def _agreement_table(measured: Measured) -> Table:
    n_ranked = len(measured.proposal.half(held_out=False))
    samples = [
        (f"{kind}, from every part of the ranking", each, measured.n_checked_pairs)
        for kind, each in measured.agreements.items()
    ]
    samples.append(
        ("every head at the last token, where the exact scores are used", measured.last_token_agreement, n_ranked)
    )
    return [
        {
            "sample": name,
            "units": len(agreement.units),
            "pairs": n_pairs,
            "Pearson": agreement.pearson,
            "Spearman": agreement.spearman,
            "largest estimate": agreement.estimated.max(),
            "its real effect": agreement.real[agreement.estimated.argmax()],
        }
        for name, agreement, n_pairs in samples
    ]


def _fate_table(measured: Measured) -> Table:
    proposal = measured.proposal
    fates = Counter(f"paired with {each.rule}" for each in proposal.counterfactuals)
    fates += Counter(f"left out, because {reason}" for reason in proposal.left_out.values())
    return [{"rows": count, "were": fate} for fate, count in fates.items()]


def _left_out_table(measured: Measured) -> Table:
    score = measured.score
    rows = [(row, reason) for row, reason in sorted(measured.proposal.left_out.items()) if reason != Reason.NOT_NEEDED]
    return [
        {
            "place": score.task.examples[row].place,
            "answer": score.task.examples[row].answer,
            "the model wrote": score.replies[row].text,
            "why": reason,
        }
        for row, reason in rows[:_ROWS_LISTED]
    ]
