"""The headline, tables and arrays of `discover`."""

from collections import Counter
from typing import Any, NamedTuple

from vlmlens import Circuit
from vlmlens.circuits import Faithfulness
from vlmlens.runs import Report
from vlmlens.runs._result import Table
from vlmlens.studies._discovery import Measured, ScoresOf
from vlmlens.studies._discovery_findings import cautions, claims, findings

_TOP = 10
_MOST_LISTED = 100
_ROWS_LISTED = 50


class CurveOf(NamedTuple):
    """Names a faithfulness curve's array."""

    kind: str
    is_random: bool

    def __str__(self) -> str:
        return f"{'random' if self.is_random else 'top'} {self.kind}"


def report(measured: Measured, examples: list[dict[str, str]], table: str) -> Report:
    rankings = measured.rankings
    arrays: dict[Any, Any] = {ScoresOf(kind): rankings[kind].scores for kind in measured.curves}
    arrays |= measured.flow.patching
    arrays |= measured.flow.knock_out
    for kind, curve in measured.curves.items():
        arrays |= {CurveOf(kind, False): curve.circuit, CurveOf(kind, True): curve.random}
    tables = {f"Faithfulness of the {kind}": _curve_table(curve) for kind, curve in measured.curves.items()}
    for kind in measured.curves:
        count = measured.verified_count(kind)
        listed = min(count or _TOP, len(rankings[kind]), _MOST_LISTED if kind == "heads" else _TOP)
        which = f"The {listed} strongest {kind}" + (f" of the circuit's {count:,}" if count else "")
        title = f"The circuit's {count} {kind}" if listed == count else which
        tables[f"{title}, and the lead lost in each region"] = rankings[kind].top(listed).frame().to_dict("records")
    tables["Estimates against real patches"] = _agreement_table(measured)
    tables["What became of the rows"] = _fate_table(measured)
    tables[f"Rows that were left out (up to {_ROWS_LISTED})"] = _left_out_table(measured)
    fates = measured.pairing.frame()
    pairs = [
        {"base": row.place, "source": row.source, "rule": row.rule, "held_out": row.half == "held out"}
        for row in fates.dropna(subset="half").itertuples()
    ]
    replies = dict(zip(fates["place"], measured.score.frame()["reply"], strict=True))
    return Report(
        headline=_headline(measured),
        claims=list(claims(measured)),
        cautions=list(cautions(measured)),
        about=f"{len(replies):,} rows of {table}",
        findings=list(findings(measured)),
        tables=tables,
        arrays=arrays,
        records={
            "ranked_by": "magnitude",
            "chosen_shares": {kind: curve.shares[measured.sizes[kind]] for kind, curve in measured.curves.items()},
            "window": measured.flow.window,
            "replies": replies,
            "pairs": pairs,
        },
        examples=examples,
    )


def _headline(measured: Measured) -> dict[str, Any]:
    score = measured.score
    heads = Circuit.mean([measured.rankings["heads"]])  # by score, so those that work for the answer come first
    return {
        "rows": len(score.replies),
        "rows_correct": sum(score.is_right),
        "accuracy": score.accuracy,
        "blank_accuracy": score.blank_accuracy,
        "pairs_ranked": len(measured.pairing.ranking),
        "pairs_held_out": len(measured.pairing.held_out),
        "top_heads": heads.top(min(len(heads), max(2 * _TOP, len(heads) // 10))).units,
        "faithfulness": {
            kind: {
                "share": curve.shares,
                "circuit": curve.circuit.mean,
                "random": curve.random.mean,
                "area": curve.area,
                "distance": curve.distance,
            }
            for kind, curve in measured.curves.items()
        },
        "circuit_sizes": {kind: measured.verified_count(kind) for kind in measured.curves},
        "gap": measured.pairing.gap,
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


def _agreement_table(measured: Measured) -> Table:
    return [
        {
            "sample": f"{kind}, from every part of the ranking",
            "units": len(agreement.units),
            "pairs": measured.n_checked_pairs,
            "Pearson": agreement.pearson,
            "Spearman": agreement.spearman,
            "largest estimate": agreement.estimated.max(),
            "its real effect": agreement.real[agreement.estimated.argmax()],
        }
        for kind, agreement in measured.agreements.items()
    ]


def _fate_table(measured: Measured) -> Table:
    fates = Counter({f"paired with {rule}": count for rule, count in measured.pairing.rules.items()})
    fates += Counter(f"left out, because {reason}" for reason in measured.pairing.left_out.values())
    return [{"rows": count, "were": fate} for fate, count in fates.items()]


def _left_out_table(measured: Measured) -> Table:
    """Rows that were only not needed come last."""
    rows = measured.score.frame().assign(why=measured.pairing.frame()["left_out"]).dropna(subset="why")
    rows = rows.sort_values("why", key=lambda reasons: reasons.str.contains("enough pairs"), kind="stable")
    return rows.rename(columns={"reply": "the model wrote"})[["place", "answer", "the model wrote", "why"]][
        :_ROWS_LISTED
    ].to_dict("records")
