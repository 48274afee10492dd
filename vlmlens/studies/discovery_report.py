"""What `discover` says: first what was found, and then how far to trust it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from vlmlens.circuits import Faithfulness, Ranking, Region
from vlmlens.circuits.wiring import UnitKind
from vlmlens.runs import Report
from vlmlens.runs.result import Table
from vlmlens.studies.discovery import FAITHFUL, SMALL, Measured, ScoresOf, smallest_faithful
from vlmlens.tasks.counterfactuals import SHARED_SOURCES, Reason, Rule

_TOP = 10
_FEW_PAIRS = 10
_GOOD_AGREEMENT = 0.7
_SOME_EFFECT = 0.1  # of the gap between base and source
_STRONG = 0.25  # of the top head's score
_ROWS_LISTED = 50


class CurveOf(NamedTuple):
    """Names a faithfulness curve's array."""

    kind: UnitKind
    is_random: bool

    def __str__(self) -> str:
        return f"{'random' if self.is_random else 'top'} {self.kind}"


def report(measured: Measured) -> Report:
    rankings = measured.rankings
    arrays: dict[Any, Any] = {ScoresOf(kind): rankings[kind].scores for kind in UnitKind}
    arrays |= measured.flow.patching
    arrays |= measured.flow.knock_out
    for kind, curve in measured.curves.items():
        arrays |= {CurveOf(kind, False): curve.circuit, CurveOf(kind, True): curve.random}
    tables = {f"Faithfulness of the {kind}": _curve_table(curve) for kind, curve in measured.curves.items()}
    tables |= {f"The top {kind}, and the lead lost in each region": _top_table(rankings[kind]) for kind in UnitKind}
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
        findings=[*_circuit_findings(measured), *_flow_findings(measured), *_trust_findings(measured)],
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
    sizes = {kind: smallest_faithful(curve) for kind, curve in measured.curves.items()}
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
        "agreement": {kind: agreement.pearson for kind, agreement in measured.agreements.items()},
    }


def _circuit_findings(measured: Measured) -> Iterator[str]:
    for kind, curve in measured.curves.items():
        ranking = measured.rankings[kind]
        strongest = ", ".join(ranking.wiring.name(kind, unit) for unit in ranking.order[:3].tolist())
        size = smallest_faithful(curve)
        if size is not None:
            yield (
                f"{curve.counts[size]:,} of the {len(ranking):,} {kind} keep {curve.circuit[size]} of the effect on "
                f"held-out pairs, where as many random ones keep {float(curve.random.mean[size]):z.2f}. "
                f"The strongest are {strongest}."
            )
        elif not curve.gap.low > 0:
            yield f"No circuit of {kind} is claimed: patching all of them costs only {curve.gap} logits of lead."
        else:
            size = curve.shares.index(SMALL)
            yield (
                f"No small circuit of {kind} was verified. The top {SMALL:.0%} keep {curve.circuit[size]} of the "
                f"effect and random ones {curve.random[size]}; a circuit must keep {FAITHFUL} and surely beat them."
            )


def _flow_findings(measured: Measured) -> Iterator[str]:
    patching = measured.flow.patching
    gap = float((measured.leads[:, 0] - measured.leads[:, 1]).mean())
    clauses = []
    for region, curve in patching.items():
        layers = (curve.mean >= curve.mean.max() / 2).nonzero()[:, 0].tolist()
        if curve.mean.max() >= _SOME_EFFECT * gap:
            clauses.append(f"the {region} in layers {layers[0]} to {layers[-1]}")
    if clauses:
        yield f"Patching changes the answer most at {', at '.join(clauses)}."


def _trust_findings(measured: Measured) -> Iterator[str]:
    score = measured.score
    proposal = measured.proposal
    n_right = sum(score.is_right)
    blank = score.blank_accuracy
    control = "" if blank is None else f", and {round(float(blank.mean) * blank.n)} with blank pictures"
    n_held_out = len(proposal.half(held_out=True))
    reasons = "".join(
        f" {count} went because {reason}." for reason, count in Counter(proposal.left_out.values()).items()
    )
    yield (
        f"The model gets {n_right} of {len(score.task)} rows right{control}. {len(measured.leads)} pairs gave the "
        f"rankings, and {n_held_out} others tested them.{reasons}"
    )
    agreements = measured.agreements.items()
    listed = ", ".join(
        f"{kind} {_correlation(each.pearson)} ({_correlation(each.spearman)})" for kind, each in agreements
    )
    yield f"Scores correlate with real patches of single units, in value (and in rank): {listed}."

    heads = measured.rankings[UnitKind.HEADS]
    scores = heads.scores.sum(0)
    if -scores.min() > _STRONG * scores.max():
        yield (
            f"Caution: {heads.wiring.name(heads.kind, int(scores.argmin()))} works against the answer, by "
            f"{-scores.min():.1f} logits. A circuit leaves such parts out, which raises its faithfulness."
        )
    if rough := [kind for kind, each in agreements if not min(each.pearson, each.spearman) >= _GOOD_AGREEMENT]:
        yield f"Caution: trust the {' and '.join(rough)} as a set, and patch any one before you make a claim of it."
    if blank is not None and blank.high >= score.accuracy.low:
        yield "Caution: blank pictures do not surely do worse, so these questions may not need their pictures."
    if n_held_out < _FEW_PAIRS:
        yield f"Caution: {n_held_out} held-out pairs are few. Give {2 * _FEW_PAIRS} or more rows that come out right."
    if n_loose := sum(each.rule is Rule.ANY for each in proposal.counterfactuals):
        yield f"Caution: in {n_loose} pair(s) the source is simply {Rule.ANY}. Source columns give closer ones."
    if proposal.shares_sources:
        yield f"Caution: {SHARED_SOURCES[0].lower()}{SHARED_SOURCES[1:]}"
    if Region.WHOLE_PICTURE in measured.flow.patching and all(example.box for example in score.task.examples):
        yield "Caution: the model has no tokens for some boxes' places, so those pictures count as a whole."


def _correlation(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.2f}"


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
    n_ranked = len(measured.leads)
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
    rows = [
        (row, reason) for row, reason in sorted(measured.proposal.left_out.items()) if reason is not Reason.NOT_NEEDED
    ]
    return [
        {
            "place": score.task.examples[row].place,
            "answer": score.task.examples[row].answer,
            "the model wrote": score.replies[row].text,
            "why": reason,
        }
        for row, reason in rows[:_ROWS_LISTED]
    ]
