"""A sparse autoencoder on the tower's patches, and whether its features mark objects."""

import os
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.measuring import timed
from tests.benchmarks.subjects import SMALL, photographs
from vlmlens import HookedVLM, Site, TrainedSae, analysis, describe_features, edit_grid, logit_diff, plots, train_sae
from vlmlens._stimuli.objects import halves, objects_in, with_article

LAYER = 10
FOLDER = Path(os.environ.get("VLMLENS_OUT", "results"), "autoencoder")
REQUEST = "Describe the image."
QUANTILES = 1 - torch.logspace(-3.3, -0.7, 12)  # a unit's thresholds
LEAST_PATCHES = 50  # of a category, in each half
GOOD = 0.5
SIZES = {
    "large": {"k": 32, "steps": 2400, "learning_rate": 7e-4},
    "small": {"k": 8, "steps": 1500, "n_features": 768},
}


def autoencoder(device):
    """A sparse autoencoder on the patches of SmolVLM-256M's tower, from the tuning half and VLMLENS_PICTURES"""
    tuning, test = halves(photographs(), 0, 500)
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()
    more = sorted(Path(os.environ["VLMLENS_PICTURES"]).glob("*.JPEG"))[::2]
    paths = [*(scene.path for scene in tuning), *more]
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0)).split(5)
    unseen = model.prepare([REQUEST] * 20, [scene.path for scene in test[:20]])
    train = partial(
        train_sae, model, Site("vision.resid_post", layers=LAYER), held_out=unseen, batch_size=512, folder=FOLDER
    )
    for size, options in SIZES.items():
        batches = (model.prepare([REQUEST] * len(part), [paths[n] for n in part]) for part in order)
        seconds, sae = timed(partial(train, batches, **options))
        sae.save(FOLDER / f"{size}.safetensors")
        print(f"  In {seconds:.0f} s: {sae}", flush=True)


def features(device):
    """Do that autoencoder's features mark COCO's objects, and do they change the answer?"""
    tuning, test = halves(photographs(), 0, 500)
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()
    saes = {size: TrainedSae.load(FOLDER / f"{size}.safetensors") for size in SIZES}
    (*seen, seen_marks), (*unseen, unseen_marks) = (recorded(model, half) for half in (tuning, test))
    names = [
        name
        for name in seen_marks
        if min(marks.get(name, torch.zeros(1)).sum() for marks in (seen_marks, unseen_marks)) >= LEAST_PATCHES
    ]
    truths = [torch.stack([marks[name] for name in names]) for marks in (seen_marks, unseen_marks)]
    random = torch.randn(seen[0].shape[1], seen[1].shape[1], generator=torch.Generator().manual_seed(0))
    kinds = {size: lambda stream, neurons, sae=sae: sae.encode(stream) for size, sae in saes.items()}
    kinds["neurons"] = lambda stream, neurons: neurons.float()
    kinds["random directions"] = lambda stream, neurons: stream @ random
    kinds["supervised probes"] = partial(probed, seen[0], truths[0])
    for kind, read in kinds.items():
        fitted, units, thresholds = best_units(read(*seen), truths[0])
        scores = f1(thresholds[:, None] < read(*unseen)[:, units].T, truths[1])
        print(
            f"  {kind}: F1 of {GOOD} in {int((scores >= GOOD).sum())} of {len(names)}; mean {analysis.student(scores)}"
        )
        print("   ", {name: round(float(score), 2) for name, score in zip(names, scores, strict=True)}, flush=True)
        if kind in saes:
            causes(model, saes[kind], {names[place]: int(units[place]) for place in fitted.topk(10).indices}, test)
    shown = model.prepare([REQUEST] * len(test), [scene.path for scene in test])
    plots.feature_page(describe_features(model, saes["small"], shown)).save(FOLDER / "features.html")


def probed(fitted, truth, stream, neurons):
    """The ceiling for one direction: a linear discriminant for each category, fitted with its labels."""
    own, shown = (torch.nn.functional.normalize(x - fitted.mean(0)) for x in (fitted, stream))
    covariance = own.T @ own / len(own) + 2e-3 * torch.eye(own.shape[1])
    return shown @ torch.linalg.solve(covariance, own.T @ truth.float().T / truth.sum(1))


def recorded(model, scenes):
    """Every patch's stream and neurons, and by category whether its centre lies in a box."""
    names = [f"vision.blocks.{LAYER}.hook_resid_post", f"vision.blocks.{LAYER}.mlp.hook_post"]
    streams, neurons, marks = [], [], {}
    for number, scene in enumerate(scenes):
        inputs = model.prepare(REQUEST, scene.path)
        _, cache = model.run_with_cache(inputs, names_filter=names, device="cpu")
        streams.append(cache[names[0]][0].float())
        neurons.append(cache[names[1]][0].half())
        for each in objects_in(scene):
            own = marks.setdefault(each.name, torch.zeros(len(scenes), len(streams[0]), dtype=torch.bool))
            own[number] = each.holds_cells(inputs.patch_boxes[0])
    return torch.cat(streams), torch.cat(neurons), {name: own.flatten() for name, own in marks.items()}


def f1(marked, truth):
    return 2 * (marked & truth).sum(1) / (marked.sum(1) + truth.sum(1))


def best_units(values, truth):
    """For each category: the best F1, and the unit and threshold that give it."""
    ranked = values[::4].sort(0).values
    thresholds = ranked[(QUANTILES * len(ranked)).long()]
    scores = []
    for threshold in thresholds:
        marked = (values > threshold).float()
        scores.append(2 * (truth.float() @ marked) / (marked.sum(0) + truth.sum(1, keepdim=True)))
    best, places = torch.stack(scores, 1).flatten(1).max(1)
    return best, places % values.shape[1], thresholds.flatten()[places]


def causes(model, sae, chosen, scenes):
    """Each feature is ablated in two photographs with its object, and added in two without."""
    found = {"ablated": [], "added": []}
    for number, (name, feature) in enumerate(chosen.items()):
        gaps = (sae.frequency - sae.frequency[feature]).abs().index_fill(0, torch.tensor(list(chosen.values())), 1)
        shares = torch.tensor([sum(each.share for each in objects_in(scene) if each.name == name) for scene in scenes])
        showing = [place for place in shares.topk(2).indices.tolist() if shares[place]]
        lacking = (shares == 0).nonzero()[2 * number :][:2, 0].tolist()
        for verb, places in {"ablated": showing, "added": lacking}.items():
            make = sae.ablate if verb == "ablated" else lambda unit: sae.steer(unit, strength=1)
            edits = {"own": make(feature), "control": make(int(gaps.argmin()))}
            question = f"Is there {with_article(name)} in the image? Answer yes or no."
            inputs = model.prepare([question] * len(places), [scenes[place].path for place in places])
            grid = edit_grid(model, inputs, edits, metric=logit_diff("Yes", "No"))
            found[verb] += [(number, *row) for row in torch.cat([grid.baseline[:, None], grid.scores], 1).tolist()]
    print("  Chosen:", chosen)
    for verb, rows in found.items():
        groups, plain, own, control = torch.tensor(rows).T
        print(f"  {verb}, {len(rows)} trials, of which {int((plain > 0).sum())} say yes without it")
        for label, change in {"its own feature": own, "one as often active": control}.items():
            interval = analysis.bootstrap(change, groups=groups.long())
            print(f"    {label}: yes over no changes by {interval}; {int((plain + change > 0).sum())} say yes")
