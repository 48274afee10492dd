"""Section 6, first study: which mechanism does gradient descent find?"""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from vlmlens.composition.autoencoders import train_autoencoder
from vlmlens.composition.detectors.regression import fitted
from vlmlens.composition.mechanisms import Convolution, Slots, Sum, Tree
from vlmlens.composition.replicates import as_table, replicated, table_bars
from vlmlens.composition.sampling import draw_seed, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

D, SYMBOLS, LISTS = 16, 40, 1600
MODELS = ("sum", "tree", "slots", "products")  # simplest first


def explained(codes: Tensor, lists: Tensor, symbols: Tensor, seen: Tensor) -> dict[str, float]:
    """Each model's R² on the lists that are not `seen`. `symbols` are the vectors that `lists` index."""
    y, places, vectors = (
        (codes - codes.mean(0)).double(),
        one_hot(lists, len(symbols)).double(),
        symbols[lists].double(),
    )
    siblings = (vectors[:, ::2, :, None] * vectors[:, 1::2, None, :]).flatten(1)
    designs = {
        "sum": places.sum(1),
        "slots": places.flatten(1),
        "products": torch.cat([places.flatten(1), siblings], 1),
    }
    weights = {name: fitted(x[seen], y[seen]) for name, x in designs.items()}
    predictions = {name: designs[name][~seen] @ w for name, w in weights.items()}
    if lists.shape[1] == 4:  # in a tree, one map turns the left subtree's two slots into the right one's
        effects = weights["slots"].unflatten(0, (4, -1))
        means = effects.mean(1, keepdim=True)
        left, right = (effects - means).flatten(0, 1).chunk(2)
        predictions["tree"] = designs["slots"][~seen] @ torch.cat([left, left @ fitted(left, right)]) + means.sum(0)
    return {
        name: float(1 - (y[~seen] - predictions[name]).square().sum() / y[~seen].square().sum())
        for name in MODELS
        if name in predictions
    }


def verdict(scores: dict[str, float]) -> str:
    """The simplest model within 0.03 of the best, if the best explains half of the variance."""
    best = max(scores.values())
    return next(name for name, score in scores.items() if score > best - 0.03) if best > 0.5 else "none"


def toy_world(rng: Generator) -> dict[str, float]:
    symbols, seed, found = unit_vectors(rng, SYMBOLS, D), draw_seed(rng), {}
    for structure, size in (("pairs", 2), ("trees", 4)):
        numbers = torch.randperm(SYMBOLS**size, generator=rng)[:LISTS]
        lists, seen = numbers[:, None] // SYMBOLS ** torch.arange(size) % SYMBOLS, torch.arange(LISTS) < 0.8 * LISTS
        items = symbols[lists]
        codes = {"planted sum": Sum(D, size).bind(items), "planted slots": Slots(D, size, seed=seed).bind(items)}
        if size == 2:
            codes["planted products"] = Convolution(D, 1).pair(*items.unbind(1))
        else:
            codes["planted tree"] = Tree(D, size, seed=seed).bind(items)
        codes["null"] = unit_vectors(rng, LISTS, D)
        for kind in ("linear", "MLP", "recursive")[: 2 + (size == 4)]:
            codes[f"{kind} autoencoder"], right = train_autoencoder(kind, symbols, lists, seen, seed=seed)
            found[f"{structure}, {kind} autoencoder: symbols decoded"] = float(right[~seen].float().mean())
        for name, own in codes.items():
            found |= {f"{structure}, {name}: {model}": r2 for model, r2 in explained(own, lists, symbols, seen).items()}
    return found


def toy_composition(**options: Unpack[Options]) -> Result:
    """Train small autoencoders on ordered pairs and on four-leaf trees, and identify how their codes compose.

    Forty symbols are vectors of 16 numbers, and so is the code. An encoder is linear, an MLP, or one MLP applied at
    every node. Four models are fitted to the codes and scored by R² on lists that neither they nor the autoencoder
    saw: a sum; a tree, whose subtrees differ by one matrix; free slots; and slots plus products of sibling symbols.
    The verdict is the simplest model within 0.03 of the best. Codes from known mechanisms, and noise, check the
    method. A linear encoder can only learn slots, so it is a further control. A trial is one random world.
    """
    with Run(STUDY, None, options, trials=(5, 20)) as run:
        found = replicated(run, "worlds", run.trials, toy_world)
        sources = dict.fromkeys(name.partition(": ")[0] for name in found)
        scores = {s: {model: found[f"{s}: {model}"] for model in MODELS if f"{s}: {model}" in found} for s in sources}
        verdicts = {source: verdict({name: float(x.mean) for name, x in own.items()}) for source, own in scores.items()}
        learnt = [source for source in sources if "autoencoder" in source]
        findings = [
            f"{s}: {verdicts[s]}. R² is {scores[s]['slots']} for slots and {scores[s]['sum'].mean:.2f} for a sum; "
            f"{found[f'{s}: symbols decoded'].mean:.2f} of held-out symbols are decoded."
            for s in learnt
        ]
        findings.append("Controls: " + "; ".join(f"{s} → {v}" for s, v in verdicts.items() if s not in learnt) + ".")
        table = [row | {"verdict": verdicts[row["code"]]} for row in as_table(found, "code")]
        return run.finish(
            headline={"verdicts": verdicts}, findings=findings, tables={"Held-out R²": table}, arrays=found
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    rows = [{name: row[name] for name in ("code", *MODELS)} for row in result.tables["Held-out R²"]]
    yield table_bars(rows, "Held-out R² of each model")


STUDY = Study(toy_composition, "The mechanism that small autoencoders learn", _figures)
