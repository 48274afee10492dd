"""A random edit, selector and metric give the oracle's result on every path, alone, batched and chunked.

Set VLMLENS_CASES=START:STOP to run other seeds than the quick ones.
"""

import os
import random

import pytest
import torch

import vlmlens as vl
from tests.checkpoints import FAMILIES
from tests.plain import close
from tests.properties.drawing import Case
from tests.properties.oracle import Oracle

SEEDS = range(*map(int, os.environ.get("VLMLENS_CASES", "0:63").split(":")))
NEW_TOKENS = 3


@pytest.mark.parametrize(("seed", "family"), [(seed, FAMILIES[seed % len(FAMILIES)]) for seed in SEEDS])
def test_every_path_agrees_with_plain_transformers(seed, family, load, load_plain):
    case = Case(random.Random(seed), load_plain(family), load(family))
    print(case)
    oracle = Oracle(case)
    every_row = range(len(case.base))
    check_scores(case, oracle, every_row)
    check_generation(case, oracle, every_row)
    if len(every_row) > 1:
        check_scores(case, oracle, [case.rng.choice(every_row)])
    if case.verb in ("patch", "zero") and len(case.layers) == 1:
        check_sweeps(case, oracle, every_row)


def expected_scores(oracle, rows):
    before, after = (torch.stack([oracle.score(row, edited=edited) for row in rows]) for edited in (False, True))
    tolerance = 3e-4
    if oracle.case.metric_name == "recovery":  # dividing by a small gap enlarges the rounding
        smallest = min(1, *(abs(float(oracle.gap(row))) for row in rows))
        tolerance *= (1 + float(after.abs().max())) / smallest
    return before, after, tolerance


def check_scores(case, oracle, rows):
    model = case.model
    inputs = case.prepared(case.base, rows)
    edit = case.edit(rows)
    metric = case.metric(rows)
    before, after, tolerance = expected_scores(oracle, rows)

    with model.edited(edit):
        logits = model(inputs)
        assert torch.equal(model.run_with_cache(inputs)[0], logits)
        if case.metric_name == "kl_divergence":
            with pytest.raises(ValueError, match="compares two runs"):
                vl.evaluate(model, inputs, metric)
        else:
            close(vl.evaluate(model, inputs, metric, memory=case.memory), after, tolerance)
    for place, row in enumerate(rows):
        expected = oracle.logits(row, edited=True)
        close(logits[place, -len(expected) :], expected, 5e-4)

    kept = vl.keep_runs(model, inputs, memory=case.memory) if case.rng.random() < 0.3 else None
    edits = {"edit": edit, "none": vl.Edit()}
    grid = vl.edit_grid(model, inputs, edits, metric=metric, memory=case.memory, kept=kept)
    close(grid.baseline, before, tolerance)
    close(grid.scores, torch.stack([after - before, 0 * before], 1), tolerance)


def check_generation(case, oracle, rows):
    model = case.model
    inputs = case.prepared(case.base, rows)
    edit = case.edit(rows)

    def under_edited():
        with model.edited(edit):
            return model.generate(inputs, max_new_tokens=NEW_TOKENS, use_cache=case.rng.random() < 0.7)

    def in_a_grid():
        edits = {"none": vl.Edit(), "edit": edit}
        return vl.generate_grid(model, inputs, edits, max_new_tokens=NEW_TOKENS, memory=case.memory)["edit"]

    for path in (under_edited, in_a_grid):
        if case.selector_name == "all" and case.verb in ("patch", "swap_subspace"):
            with pytest.raises(ValueError, match=r"generated tokens.*at\.prompt"):  # the source has none of those
                path()
        else:
            for row, text in zip(rows, path(), strict=True):
                assert oracle.text(row, NEW_TOKENS) in (text, None)


def check_sweeps(case, oracle, rows):
    """The edit of one layer, or of one head, is a cell of a sweep."""
    model = case.model
    (layer,) = case.layers
    cell = (layer,)
    if case.n_heads:
        if not case.heads or len(case.heads[layer]) > 1:
            return
        cell = (layer, case.heads[layer][0])
    base = case.prepared(case.base, rows)
    source = case.prepared(case.source, rows)
    before, after, tolerance = expected_scores(oracle, rows)
    options = {"where": case.where.ours(rows), "metric": case.metric(rows), "memory": case.memory}
    kept = vl.keep_runs(model, base, source, activations=case.activation) if case.rng.random() < 0.5 else None

    if case.verb == "zero":
        sweep = vl.ablation_sweep(model, base, case.activation, kept=kept, **options)
    else:
        sweep = vl.patch_sweep(model, base, source, case.activation, kept=kept, **options)
    close(sweep.scores[:, *cell], after - before, tolerance)
    if case.verb == "patch" and case.metric_name != "kl_divergence":
        exact = vl.attribution_sweep(model, base, source, case.activation, layers=layer, rescore=99, **options).exact
        close(exact.scores[:, exact.axes["edit"].index(cell if case.n_heads else layer)], after - before, tolerance)
