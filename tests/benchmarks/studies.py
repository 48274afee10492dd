"""Whole studies, and how well attribution patching ranks heads."""

import torch
from scipy.stats import spearmanr

from tests.benchmarks.measuring import Timing, agree, show, timed
from tests.benchmarks.subjects import small
from vlmlens import HookedVLM, Site, analysis, at, attribution_sweep, binding, collect, logit_diff, patch_sweep
from vlmlens._stimuli.asking import trial_inputs
from vlmlens._stimuli.description import grid_trial
from vlmlens._stimuli.layouts import distinct
from vlmlens.binding._studies.circuit import contexts
from vlmlens.tasks import Lab


def rsa(device):
    """A 2×2 rsa study of 1,600 trials on SmolVLM-256M, analysis included"""
    plain = small(device)
    lab, trials = (
        Lab(HookedVLM.from_hf(plain.hf, plain.processor)),
        [grid_trial(distinct(4), 2, 0, n) for n in range(6)],
    )
    ours = Timing.of([timed(lambda: binding.rsa(lab, grid=2, trials=1600))[0]])
    seconds, theirs = zip(
        *(
            timed(lambda t=t: plain.record(plain.encode([t.scene.draw()], prefill=t.stem), "z")[20][0, -1])
            for t in trials
        ),
        strict=True,
    )
    found = collect(lab.model, trial_inputs(lab, trials), Site("z", layers=20, where=at.last)).values[:, 0, 0]
    show("vlmlens", ours)
    show(
        "One HF run a trial, scaled from single trials",
        Timing.of([1600 * s for s in seconds]),
        ours,
        agree("HF", torch.stack(theirs), found, torch.float32),
    )


def attribution(device):
    """Attribution patching against the exact sweep on SmolVLM-256M: all heads, last token, 8 circuit trials"""
    plain = small(device)
    lab, trials = Lab(HookedVLM.from_hf(plain.hf, plain.processor)), [contexts(0, "fit", n) for n in range(8)]
    clean, swapped, changed = (trial_inputs(lab, own) for own in zip(*trials, strict=True))
    for stage, source in (("id_selection", swapped), ("feature_retrieval", changed)):
        metric = logit_diff([t.expected(stage).color for t in trials], [t.clean.answer.color for t in trials])
        arguments, options = (lab.model, clean, source, "z"), {"where": at.last, "metric": metric}
        seconds, exact = timed(lambda a=arguments, o=options: patch_sweep(*a, **o))
        print(f"  {stage}: exact, {seconds:.1f} s")
        for steps in (None, 4):
            seconds, estimate = timed(lambda a=arguments, o=options, n=steps: attribution_sweep(*a, **o, steps=n))
            pairs = zip(exact.scores.flatten(1), estimate.scores.flatten(1), strict=True)
            rho, top = torch.tensor(
                [
                    (spearmanr(a, b).statistic, torch.isin(a.topk(10).indices, b.topk(10).indices).sum())
                    for a, b in pairs
                ]
            ).T
            print(
                f"    steps={steps}: {seconds:.1f} s; Spearman {analysis.student(rho)}; of the top 10, "
                f"{analysis.student(top)}"
            )
