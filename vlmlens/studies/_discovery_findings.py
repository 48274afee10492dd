"""What `discover` says: first what was found, and then how far to trust it."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from vlmlens.analysis import Interval
from vlmlens.circuits import Region
from vlmlens.studies._discovery import FAITHFUL, KINDS, NO_NEURONS, SMALL, Measured

_MOST_ROWS = 0.5
_GOOD_AGREEMENT = 0.7
_SOME_EFFECT = 0.1  # of the gap between base and source
_STRONG = 0.25  # of the top head's score


def findings(measured: Measured) -> Iterator[str]:
    yield from (_circuit(measured, kind) if kind in measured.curves else NO_NEURONS for kind in KINDS)
    yield from _flow(measured)
    yield _rows(measured)
    yield _agreement(measured)
    yield from (f"Caution: {caution}" for caution in (*_about_the_circuits(measured), *_about_the_pairs(measured)))


def _circuit(measured: Measured, kind: str) -> str:
    curve = measured.curves[kind]
    ranking = measured.rankings[kind]
    if not measured.matters(kind):
        return (
            f"No circuit of {kind} is claimed. Base and source differ by {measured.pairing.gap:.1f} logits, "
            "and all the "
            f"{kind} together carry {curve.gap}, which is too little or too unsure."
        )
    effect = f"of the {curve.gap.mean:.1f} logits that all {kind} carry"
    size = measured.smallest_faithful(kind)
    if size is None:
        size = curve.shares.index(SMALL)
        return (
            f"No small circuit of {kind} was verified. The top {SMALL:.0%} keep {curve.circuit[size]} {effect}, and "
            f"random ones {curve.random[size]}. A circuit must keep {FAITHFUL} and surely beat them."
        )
    count = curve.counts[size]
    strongest = ", ".join(ranking.top(min(3, count)).frame()["unit"])
    return (
        f"On held-out pairs, {count:,} of the {len(ranking):,} {kind} keep {curve.circuit[size]} {effect}, and as many "
        f"random ones keep {float(curve.random.mean[size]):z.2f}. Strongest: {strongest}."
    )


def _flow(measured: Measured) -> Iterator[str]:
    least = _SOME_EFFECT * measured.pairing.gap
    has_pictures = measured.score.blank_accuracy is not None
    places = [
        f"the {region if has_pictures or region != Region.WHOLE_PICTURE else 'differing words'} in {_peaks(curve)}"
        for region, curve in measured.flow.patching.items()
        if curve.mean.max() >= least
    ]
    if places:
        yield f"Patching changes the answer most at {'; at '.join(places)}."
    if cuts := measured.flow.knock_out:
        route = max(cuts, key=lambda route: float(cuts[route].mean.max()))
        name = str(route) if has_pictures else str(route).replace("picture", "differing words")
        if cuts[route].mean.max() >= least:
            yield f"The route that the answer needs most is {name}, around {_peaks(cuts[route])}."
    else:
        yield "No routes were cut, since this model's linear attention has no pattern in which to cut them."


def _peaks(curve: Interval) -> str:
    """The layers in which a curve reaches half its height."""
    is_high = (curve.mean >= curve.mean.max() / 2).tolist()
    bands = [list(layers) for high, layers in groupby(range(len(is_high)), key=is_high.__getitem__) if high]
    spans = [f"{band[0]} to {band[-1]}" if len(band) > 1 else str(band[0]) for band in bands]
    return f"layer{'s' if sum(is_high) > 1 else ''} {' and '.join(spans)}"


def _rows(measured: Measured) -> str:
    score = measured.score
    pairing = measured.pairing
    went = "".join(f" {count} went, each because {why}." for why, count in Counter(pairing.left_out.values()).items())
    blank = score.blank_accuracy
    control = ". The table has no pictures"
    if blank is not None:
        control = f", and {round(float(blank.mean) * blank.n)} with blank pictures"
    return (
        f"The model gets {sum(score.is_right)} of {len(score.replies)} rows right{control}. "
        f"{len(pairing.ranking)} pairs gave the rankings, and {len(pairing.held_out)} others "
        f"tested them.{went}"
    )


def _agreement(measured: Measured) -> str:
    agreements = measured.agreements
    listed = [f"{kind} {_number(each.pearson)} ({_number(each.spearman)})" for kind, each in agreements.items()]
    return (
        f"Up to {max(len(each.units) for each in agreements.values())} units of each kind, the strongest among them, "
        f"were patched singly in {measured.n_checked_pairs} pairs. The scores correlate with those patches in value "
        f"(and in rank): {', '.join(listed)}."
    )


def _about_the_circuits(measured: Measured) -> Iterator[str]:
    heads = measured.rankings["heads"].frame()
    if -heads["score"].min() > _STRONG * heads["score"].max():
        yield (
            f"{heads['unit'].iloc[-1]} works against the answer, by {-heads['score'].min():.1f} "
            "logits. A circuit leaves such parts out, which raises its faithfulness."
        )
    agreements = measured.agreements.items()
    if rough := [kind for kind, each in agreements if not min(each.pearson, each.spearman) >= _GOOD_AGREEMENT]:
        yield f"trust the {' and '.join(rough)} as a set, and patch any one before you make a claim of it."


def _about_the_pairs(measured: Measured) -> Iterator[str]:
    score = measured.score
    blank = score.blank_accuracy
    if score.accuracy.mean < _MOST_ROWS:
        wrong = score.frame().query("not right").iloc[0]
        yield (
            f"most rows are wrong, so the circuits describe only the rest. For example, {wrong['place']}: the "
            "answer is "
            f"{wrong['answer']!r}, and the model wrote {wrong['reply'].strip()!r}. If the model only words its answers "
            "otherwise, ask for a short answer or add a prefill column."
        )
    if blank is not None and blank.high >= score.accuracy.low:
        yield "blank pictures do not surely do worse, so these questions may not need their pictures."
    yield from (caution[0].lower() + caution[1:] for caution in measured.pairing.cautions)


def _number(correlation: float) -> str:
    return "undefined" if math.isnan(correlation) else f"{correlation:.2f}"
