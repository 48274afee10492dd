"""From a table to a verified circuit."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Unpack

from vlmlens import Circuit, HookedVLM, pair_rows, score_task
from vlmlens._conversion import integer, listed
from vlmlens._work.progress import announce
from vlmlens.circuits import (
    check_estimates,
    faithfulness,
    rank_units,
    trace_flow,
)
from vlmlens.circuits._testing import SHARES
from vlmlens.runs import Options, Run, register_study
from vlmlens.studies._discovery import KINDS, PAIRS, SMALL, Discovery, Measured, chosen_size, circuit_claim
from vlmlens.studies._discovery_examples import illustrations
from vlmlens.studies._discovery_figures import figures
from vlmlens.studies._discovery_report import report
from vlmlens.studies._table_options import sampled, with_the_table_read
from vlmlens.tasks import Lab, Pairing, TaskScore

_PAIRS_CHECKED = 8  # against real patches
_PAIRS_TRACED = 12


def discover(
    model: HookedVLM | Lab,
    *,
    task: Any,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    instruction: str | None = None,
    only: Sequence[str] | Mapping[str, Any] | None = None,
    kinds: Sequence[str] | None = None,
    pairs: int = 64,
    longest_side: int | None = None,
    memory: float | None = None,
    **options: Unpack[Options],
) -> Discovery:
    """Find the heads, neurons and edges that answer a table's questions, and test them on other pictures.

    The model answers every row, with its own pictures and with blank ones. The rows that it gets right are split in two
    by picture. Each row, the base, gets a source: a similar prompt with another answer. The lead is the logit of the
    base's answer minus that of the source's. To patch a part of the model is to give it the output that it has in the
    source.

    One half shows where the answer flows, and ranks the parts by the lead that is lost when each is patched. An edge is
    what one head or MLP adds to the input of a later one. Parts that work against the answer rank as high as those that
    work for it. Heads at the last token are patched exactly. The other scores are estimated by integrated gradients,
    and a sample of them is compared with real patches.

    A circuit is the top share of the heads, the neurons or the edges. It is kept, and all others of that kind are
    patched. Its faithfulness is 0 if the mean lead is then as with all of them patched, and 1 if it is the whole
    model's. Its size is chosen within the first half: it is the smallest, up to a fifth of the units, that comes near
    1.

    The other half only tests that circuit, beside random ones of its size.

    Args:
        model: The model, or a `Lab`.
        task: A `Task`, or a table that `Task.of` reads. `trials` takes that many of its rows at random.
        columns: Your names for our columns, as for `Task.of`.
        folder: As for `Task.of`.
        instruction: As for `Task.of`.
        only: Keep the rows with these values, such as `["split=test"]`.
        kinds: Which of "heads", "neurons" and "edges" to study; by default all. Heads are always studied, and first.
        pairs: The most pairs in each half.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    given = {"task": task, "folder": folder, "columns": columns, "instruction": instruction, "only": only}
    task = with_the_table_read(given)["task"]
    lab = Lab.of(model, options)
    if options.get("trials") is not None:
        options["trials"] = min(len(task), integer(options["trials"], "The number of trials", minimum=1))
    settings = {"task": task.checksum, "pairs": integer(pairs, "`pairs`", minimum=3), "longest_side": longest_side}
    chosen = [kind for kind in KINDS if kinds is None or kind in ("heads", *listed(kinds))]
    if unknown := set(listed(kinds or [])) - set(KINDS):
        raise ValueError(f"The kinds of unit are {', '.join(KINDS)}; not {min(unknown)!r}.")
    settings |= {} if len(chosen) == len(KINDS) else {"kinds": chosen}
    budget = None if memory is None else integer(memory, "`memory`, in bytes,", minimum=1)
    with Run(STUDY, lab.model, options, trials=(len(task), len(task)), **settings) as run:
        with run.resumable():
            score = score_task(lab, sampled(task, run), longest_side=longest_side, memory=budget)
            pairing = pair_rows(score, pairs=pairs, seed=run.seed, memory=budget)
            measured = _measure(lab.model, score, pairing, chosen, run.seed, budget)
        examples = list(illustrations(lab.model, measured))
        return Discovery._of(run.finish(report(measured, examples, task.name), beside={PAIRS: pairing}), pairing)


def _measure(
    model: HookedVLM, score: TaskScore, pairing: Pairing, kinds: list[str], seed: int, memory: int | None
) -> Measured:
    pairs = pairing.ranking
    # On the pairs that ranked it, a circuit looks better than it is. So the last third choose the size before they
    # rank.
    n_first = len(pairs) - len(pairs) // 3
    n_checked = min(_PAIRS_CHECKED, n_first)
    parts = [pairs[start:stop] for start, stop in pairwise([0, n_checked, n_first, len(pairs)]) if start < stop]
    by_part = [rank_units(model, part, kinds=kinds, memory=memory) for part in parts]

    def ranking(kind: str, n_parts: int) -> Circuit:
        return Circuit.mean([each[kind] for each in by_part[:n_parts]], list(map(len, parts[:n_parts]))).by_magnitude()

    rankings = {kind: ranking(kind, len(parts)) for kind in by_part[0]}
    curve = partial(faithfulness, model, seed=seed, memory=memory)
    small = [share for share in SHARES if share <= SMALL]
    sizes, curves = {}, {}
    for kind in rankings:
        sizes[kind] = chosen_size(curve(ranking(kind, len(parts) - 1), parts[-1], shares=small, random=False))
        curves[kind] = curve(rankings[kind], pairing.held_out)
        claim = circuit_claim(kind, curves[kind], sizes[kind], pairing.gap)
        announce(f"{claim.verdict.capitalize()}: {claim.statement} {claim.measure}: {claim.estimate}.")
    return Measured(
        score=score,
        pairing=pairing,
        flow=trace_flow(model, pairs[:_PAIRS_TRACED], memory=memory),
        rankings=rankings,
        agreements={kind: check_estimates(model, by_part[0][kind], parts[0], memory=memory) for kind in rankings},
        n_checked_pairs=n_checked,
        sizes=sizes,
        curves=curves,
    )


STUDY = register_study(
    discover,
    title="The circuit of your own task",
    figures=figures,
    before_loading=with_the_table_read,
)
