"""What `discover` says in words: its claims, its cautions, and what else it found."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from vlmlens.analysis import Interval
from vlmlens.analysis._intervals import paired_change
from vlmlens.circuits import Region
from vlmlens.runs._claims import Claim
from vlmlens.studies._discovery import NO_NEURONS, Measured

_MOST_ROWS = 0.5
_GOOD_AGREEMENT = 0.7
_SOME_EFFECT = 0.1  # of the gap between base and source


def claims(measured: Measured) -> Iterator[Claim]:
    """Their figures are the first of `figures`."""
    yield from (replace(measured.claim(kind), figure=place) for place, kind in enumerate(measured.curves))
    score = measured.score
    if score._blank_replies:
        yield Claim(
            "The model needs the pictures to answer.",
            "Accuracy with them, less that with blank ones",
            paired_change(*map(score._credits, (score.replies, score._blank_replies)), groups=score._scored_groups),
            least=0.1,
            figure=len(measured.curves),
        )


def cautions(measured: Measured) -> Iterator[str]:
    score = measured.score
    if score.accuracy.mean < _MOST_ROWS:
        wrong = score.frame().query("not right").iloc[0]
        yield (
            f"Most rows are wrong, so the circuits describe only the rest. For example, {wrong['place']}: the answer "
            f"is {wrong['answer']!r}, and the model wrote {wrong['reply'].strip()!r}. If the model only words its "
            "answers otherwise, ask for a short answer or add a prefill column."
        )
    agreements = measured.agreements.items()
    rough = [kind for kind, each in agreements if not min(each.pearson, each.spearman) >= _GOOD_AGREEMENT]
    if verified := [kind for kind in rough if measured.verified_count(kind)]:
        yield f"The scores of single {' and '.join(verified)} are rough. Patch any one before you make a claim of it."
    yield from measured.pairing.cautions


def findings(measured: Measured) -> Iterator[str]:
    yield _rows(measured)
    yield from (_strongest(measured, kind) for kind in measured.curves)
    if "neurons" not in measured.rankings["heads"]._among.wiring.kinds:  # type: ignore[union-attr]
        yield NO_NEURONS
    yield from _flow(measured)
    yield _agreement(measured)


def _strongest(measured: Measured, kind: str) -> str:
    ranking = measured.rankings[kind]
    strongest = ranking.top(min(3, len(ranking))).frame()
    named = [f"{row.unit}{' (against the answer)' * (row.score < 0)}" for row in strongest.itertuples()]
    return f"The strongest {kind} are {', '.join(named)}."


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


def _number(correlation: float) -> str:
    return "undefined" if math.isnan(correlation) else f"{correlation:.2f}"
