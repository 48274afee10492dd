"""From a table to a verified circuit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from vlmlens import HookedVLM
from vlmlens._activations.wiring import UnitKind
from vlmlens._conversion import integer
from vlmlens._model.checksums import digest
from vlmlens.circuits import Agreement, Faithfulness, Flow, Pairs, Ranking, Region
from vlmlens.circuits._agreement import UNITS_CHECKED, real_effects, spread_units
from vlmlens.circuits._attribution import STEPS, UnitEffects, check_gradient_fits, unit_effects
from vlmlens.circuits._faithfulness import SHARES, Leads, count_of, curve_leads
from vlmlens.circuits._flow import default_window, flow_losses
from vlmlens.runs import Options, Run, register_study
from vlmlens.runs._trials import Trials
from vlmlens.studies._discovery import Discovery, Measured
from vlmlens.studies._discovery_examples import illustrated
from vlmlens.studies._discovery_figures import figures
from vlmlens.studies._discovery_report import report
from vlmlens.tasks import Lab, Task, TaskScore, generator
from vlmlens.tasks._asking import Asker
from vlmlens.tasks._counterfactuals import FEWEST_PAIRS, MOST_PAIRS, Counterfactual, both_leads, prepared, propose
from vlmlens.tasks._scoring import ROWS_AT_ONCE, reply_length, write_replies

_PAIRS_AT_ONCE = 4
_PAIRS_CHECKED = 8  # against real patches
_PAIRS_TRACED = 12
_EXAMPLES = 4


def discover(
    model: HookedVLM | Lab,
    *,
    task: Any,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    pairs: int = MOST_PAIRS,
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
    what one head or MLP adds to the input of a later one. Heads at the last token are patched exactly. The other scores
    are estimated by integrated gradients, and a sample of them is compared with real patches.

    The other half tests the rankings. The top share of the heads, the neurons or the edges is kept, and all others of
    that kind are patched. Faithfulness is 0 if the mean lead is then as with all of them patched, and 1 if it is the
    whole model's. It passes 1 if the circuit leaves out parts that work against the answer.

    Args:
        model: The model, or a `Lab`.
        task: A `Task`, or a table that `Task.of` reads. `trials` takes that many of its rows at random.
        columns: Your names for our columns, as for `Task.of`.
        pairs: The most pairs in each half.
        longest_side: Shrink any picture that is longer than this many pixels.
        memory: Bytes to spend on activations.
    """
    task = Task.of(task, columns=columns)
    asker = Asker(Lab.of(model, options), longest_side)
    pairs = integer(pairs, "`pairs`", minimum=FEWEST_PAIRS)
    if options.get("trials") is not None:
        options["trials"] = min(len(task), integer(options["trials"], "The number of trials", minimum=1))
    asker.check(task)
    check_gradient_fits(asker.lab.model, len(asker.row(max(task.examples, key=asker.n_pixels))), STEPS)
    settings = {"task": task.checksum, "pairs": pairs, "longest_side": asker.longest_side}
    with Run(STUDY, asker.lab.model, options, trials=(len(task), len(task)), **settings) as run:
        budget = None if memory is None else integer(memory, "`memory`, in bytes,", minimum=1)
        return Discovery(**vars(run.finish(report(_measure(run, asker, task, pairs, budget)))))


@dataclass(frozen=True)
class _Steps:
    """Runs each step as a stage over some pairs, so that it resumes and is shared among processes."""

    run: Run
    score: TaskScore
    memory: int | None

    @property
    def model(self) -> HookedVLM:
        return self.score.asker.lab.model

    def stage(
        self, name: str, chosen: Sequence[Counterfactual], work: Callable[[Pairs], Mapping[Any, Any]], given: Any = None
    ) -> Trials:
        def compute(chunk: range) -> dict[Any, Any]:
            pairs = prepared(self.score, chosen[chunk.start : chunk.stop])
            return {**work(pairs), "groups": pairs.groups}

        given = [self.score.task.checksum, chosen, given]
        return self.run.stage(name, len(chosen), compute, batch=_PAIRS_AT_ONCE, given=given)

    def leads(self, chosen: Sequence[Counterfactual]) -> Tensor:
        return self.stage("pairs", chosen, lambda pairs: {"leads": both_leads(self.score, pairs, self.memory)})["leads"]

    def flow(self, chosen: Sequence[Counterfactual]) -> Flow:
        losses = self.stage("flow", chosen, partial(flow_losses, self.model, window=None, memory=self.memory))
        return Flow.from_losses(losses, losses["groups"])

    def effects(self, chosen: Sequence[Counterfactual]) -> UnitEffects:
        """The sums of each group of `_PAIRS_CHECKED` pairs. Here a trial is such a group, to keep the files small."""
        groups = [chosen[start : start + _PAIRS_CHECKED] for start in range(0, len(chosen), _PAIRS_CHECKED)]

        def compute(chunk: range) -> dict[str, Tensor]:
            pairs = (prepared(self.score, groups[group]) for group in chunk)
            sums = [unit_effects(self.model, each, steps=STEPS, memory=self.memory) for each in pairs]
            return dict(zip(UnitEffects._fields, map(torch.stack, zip(*sums, strict=True)), strict=True))

        found = self.run.stage("ranking", len(groups), compute, batch=1, given=[self.score.task.checksum, chosen])
        return UnitEffects(*(found[name] for name in UnitEffects._fields))

    def agreement(self, ranking: Ranking, chosen: Sequence[Counterfactual]) -> Agreement:
        units = spread_units(ranking, UNITS_CHECKED)

        def patched(pairs: Pairs) -> dict[str, Tensor]:
            return {"real": real_effects(self.model, ranking, pairs, units, self.memory)}

        real = self.stage(f"checking-{ranking.kind}", chosen, patched, given=units)["real"]
        return Agreement(units, ranking.scores.sum(0)[units], real.mean(0))

    def curve(self, ranking: Ranking, chosen: Sequence[Counterfactual]) -> Faithfulness:
        counts = [count_of(share, len(ranking)) for share in SHARES]
        order = ranking.order

        def verified(pairs: Pairs) -> dict[str, Tensor]:
            leads = curve_leads(self.model, pairs, ranking.kind, order, counts, seed=self.run.seed, memory=self.memory)
            return leads._asdict()

        found = self.stage(f"verifying-{ranking.kind}", chosen, verified, given=digest(order.tolist()))
        return Faithfulness.from_leads(Leads(*(found[name] for name in Leads._fields)), SHARES, counts, found["groups"])

    def examples(self, heads: Ranking, chosen: Sequence[Counterfactual]) -> list[dict[str, str]]:
        if not self.score.task.examples[0].pictures:
            return []
        with_a_pattern = (head for head in heads.top(share=1).units if not self.model.blocks[head[0]].is_linear)
        top = list(with_a_pattern)[:5]
        by_row = {each.row: each for each in chosen}

        def drawn(pairs: Pairs) -> dict[str, list[Any]]:
            rows = enumerate(pairs.numbers)
            return {"examples": [illustrated(self.score, by_row[row], pairs[place], top) for place, row in rows]}

        return self.stage("examples", chosen, drawn, given=top)["examples"]


def _measure(run: Run, asker: Asker, task: Task, most_pairs: int, memory: int | None) -> Measured:
    score = _score(run, asker, task, memory)
    steps = _Steps(run, score, memory)
    model = steps.model
    proposed = propose(score, most=most_pairs, seed=run.seed)
    leads = steps.leads(proposed.counterfactuals)
    proposal = proposed.checked(score, leads)
    gaps = leads[:, 0] - leads[:, 1]
    to_rank_by = proposal.half(held_out=False)
    held_out = proposal.half(held_out=True)

    flow = steps.flow(to_rank_by[:_PAIRS_TRACED])
    by_group = steps.effects(to_rank_by)
    effects = UnitEffects(*(sums.sum(0) for sums in by_group))
    rankings = effects.rankings(model, len(to_rank_by))
    checked = to_rank_by[:_PAIRS_CHECKED]
    of_the_checked = UnitEffects(*(sums[0] for sums in by_group)).rankings(model, len(checked))
    exact = effects.heads[Region.LAST_TOKEN] / len(to_rank_by)
    return Measured(
        score=score,
        proposal=proposal,
        whole_gap=float(gaps[[proposed.counterfactuals.index(each) for each in held_out]].mean()),
        flow=flow,
        window=default_window(model),
        rankings=rankings,
        agreements={ranking.kind: steps.agreement(ranking, checked) for ranking in of_the_checked.values()},
        last_token_agreement=Agreement(torch.arange(len(exact)), effects.last_token_estimates / len(to_rank_by), exact),
        n_checked_pairs=len(checked),
        curves={ranking.kind: steps.curve(ranking, held_out) for ranking in rankings.values()},
        examples=steps.examples(rankings[UnitKind.HEADS], held_out[:_EXAMPLES]),
    )


def _score(run: Run, asker: Asker, task: Task, memory: int | None) -> TaskScore:
    """The rows are answered in a random order, so that more trials go on from fewer."""
    order = generator(run.seed, "rows", 0).permutation(len(task))[: run.trials]
    n_tokens = reply_length(asker, task)

    def answer(chunk: range) -> Mapping[str, list[Any]]:
        return write_replies(asker, [task.examples[row] for row in order[chunk]], n_tokens, memory)

    written = run.stage("answers", len(order), answer, batch=ROWS_AT_ONCE)
    in_the_tables_order = {name: [tokens[place] for place in order.argsort()] for name, tokens in written.items()}
    return TaskScore(task[sorted(order)], asker, in_the_tables_order)


def _with_the_table_read(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"task": Task.of(arguments["task"], columns=arguments.get("columns")), "columns": None}


STUDY = register_study(
    discover,
    title="The circuit of your own task",
    figures=figures,
    opening_figures=1,
    before_loading=_with_the_table_read,
)
