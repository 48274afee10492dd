"""A user's script, for one process or for torchrun: `python -m tests.runs.shared_calls MODEL TABLE OUT`."""

import os
import sys

import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import vlmlens as vl
from vlmlens import Site, at, circuits

METRIC = vl.logit_diff("red", "blue")


def numbers(model, task):
    """Each method's numbers."""
    site = Site("resid_post", layers=1, where=at.last)
    score = vl.score_task(model, task, edits={"off": vl.ablate(site)})
    pairing = vl.pair_rows(score)
    pairs = pairing.ranking
    heads = circuits.rank_units(model, pairs, steps=1)["heads"]
    written = vl.generate_grid(model, pairs, {"off": vl.ablate(site)}, max_new_tokens=2)["off"]
    return {
        "score": torch.tensor(score.frame()["right"].tolist()).float(),
        "written": torch.tensor(list("".join(written).encode())).float(),
        "ranking": heads.scores,
        "faithfulness": circuits.faithfulness(model, heads, pairing, shares=[0.5]).random.mean,
        "evaluate": vl.evaluate(model, pairs),
        "collect": vl.collect(model, pairs.base, site).values,
        "sweep": vl.patch_sweep(model, pairs, "z", where=at.last).scores,
        "estimate": vl.attribution_sweep(model, pairs, "z").scores,
        "saliency": vl.saliency(model, pairs).scores,
        "lens": vl.logit_lens(model, pairs).probabilities,
        "vector": vl.learn_vector(model, site, pairs, steps=2, learning_rate=1e-5).values.values,
    }


if __name__ == "__main__":
    folder, table, out = sys.argv[1:]
    rank = int(os.environ.get("RANK", 0))
    model, task = vl.HookedVLM.from_pretrained(folder), vl.Task.of(table)
    with FlopCounterMode(display=False) as counter:
        vl.patch_sweep(model, model.prepare(task), model.prepare(task[0]), "resid_pre", where=at.last, metric=METRIC)
    found = numbers(model, task) | {"work": torch.tensor(float(counter.get_total_flops()))}
    found["own rows"] = vl.evaluate(model, model.prepare(task[rank::2]), METRIC)
    save_file({name: values.contiguous() for name, values in found.items()}, f"{out}/{rank}.safetensors")
