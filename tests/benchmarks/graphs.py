"""Attribution graphs of colour questions."""

from pathlib import Path

import torch
from scipy.stats import pearsonr

from tests.benchmarks.measuring import Timing, timed
from tests.benchmarks.subjects import SMALL
from vlmlens import HookedVLM, Task, analysis, attribution_graph, logit_diff

N_ROWS = 5


def graphs(device):
    """The graphs of the example table's first rows on SmolVLM-256M, from pixels"""
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()
    task = Task.of(Path(__file__).parents[2] / "examples" / "colors" / "task.csv")
    seconds, scores = [], []
    for row, answer in zip(task.examples[:N_ROWS], task.answers, strict=False):
        inputs = model.prepare(row.question, row.pictures[0].load(), prefill="It is")
        metric = logit_diff(answer, next(other for other in task.answers[N_ROWS:] if other != answer))
        spent, graph = timed(lambda i=inputs, m=metric: attribution_graph(model, i, metric=m))
        print("   ", graph, flush=True)
        seconds.append(spent)
        losses = [*graph.lost.values(), float(graph.lost_by_chance.mean())]
        scores.append([graph.baseline, *losses, pearsonr(graph.estimates, graph.effects).statistic])
    whole, *losses, agreement = torch.tensor(scores).T
    for name, lost in zip([*graph.lost, "random"], losses, strict=True):
        print(f"  The share of the metric that is lost without {name} nodes: {analysis.student(lost / whole)}")
    print(f"  Estimates against real effects: {analysis.student(agreement)}; a graph takes {Timing.of(seconds)}")
