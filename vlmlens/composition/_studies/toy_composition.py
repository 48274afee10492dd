"""Section 6, first study: which mechanism does gradient descent find?"""

from collections.abc import Iterator
from typing import NamedTuple, Unpack

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from vlmlens.composition._autoencoders import Encoder, train_autoencoder
from vlmlens.composition._measures import (
    Estimates,
    Measure,
    as_table,
    measures,
    table_bars,
)
from vlmlens.composition._replicates import PAPER, SUITE, replicated
from vlmlens.composition._sampling import draw_seed, unit_vectors
from vlmlens.composition.detectors._regression import fitted
from vlmlens.composition.mechanisms import Convolution, Mechanism, Slots, Sum, Tree
from vlmlens.runs import Claim, Options, Report, Result, Run, register_study

D, SYMBOLS, LISTS = 16, 40, 1600
MODELS = ("sum", "tree", "slots", "products")  # simplest first
DECODED, SCORES = "symbols decoded", "Held-out R²"
UNTRAINED, GAIN, DECODED_UNTRAINED = "slots, untrained", "gain from training", "decoded, untrained"
_DESIGN = "with untrained encoders"  # stored trials of any other design are made anew


class Structure(NamedTuple):
    name: str
    size: int
    planted: tuple[str, ...]
    encoders: tuple[Encoder, ...]


STRUCTURES = (
    Structure("pairs", 2, planted=("sum", "slots", "products"), encoders=(Encoder.LINEAR, Encoder.MLP, Encoder.ROUGH)),
    Structure("trees", 4, planted=("sum", "slots", "tree"), encoders=tuple(Encoder)),
)


class Code(NamedTuple):
    """Where some lists' codes come from: a known mechanism, an autoencoder, or, with neither, noise."""

    structure: Structure
    planted: str | None = None
    encoder: str | None = None

    def __str__(self) -> str:
        if self.planted:
            return f"{self.structure.name}, planted {self.planted}"
        if self.encoder:
            return f"{self.structure.name}, {self.encoder} autoencoder"
        return f"{self.structure.name}, null"


LEARNT = [Code(structure, encoder=encoder) for structure in STRUCTURES for encoder in structure.encoders]


def toy_composition(**options: Unpack[Options]) -> Result:
    """Train small autoencoders on ordered pairs and on four-leaf trees, and identify how their codes compose.

    Forty symbols are vectors of 16 numbers, and so is the code. An encoder is linear, an MLP, or one MLP applied at
    every node. Four models are fitted to the codes and scored by R² on lists that neither they nor the autoencoder
    saw: a sum; a tree, whose subtrees differ by one matrix; free slots; and slots plus products of sibling symbols.
    The verdict is the simplest model within 0.03 of the best. Codes from known mechanisms, and noise, check the
    method. A trial is one random world.

    Slots fit any linear encoder exactly, and an ordinary MLP starts out nearly linear. So each encoder is also scored
    before training, and only the gain can be put down to learning. The rough MLP has sine units and large first
    weights, so it starts far from slots, and shows whether training itself leads there.
    """
    with Run(STUDY, None, options, trials=(5, 20)) as run:
        shares = measures(LEARNT, (DECODED, DECODED_UNTRAINED))
        return run.finish(_report(replicated(run, "worlds", run.trials, toy_world, shares=shares, given=_DESIGN)))


def toy_world(rng: Generator) -> dict[Measure, float]:
    symbols = unit_vectors(rng, SYMBOLS, D)
    seed = draw_seed(rng)
    seen = torch.arange(LISTS) < 0.8 * LISTS
    found = {}
    for structure in STRUCTURES:
        numbers = torch.randperm(SYMBOLS**structure.size, generator=rng)[:LISTS]
        lists = numbers[:, None] // SYMBOLS ** torch.arange(structure.size) % SYMBOLS
        codes = {Code(structure, planted=name): _planted(name, symbols[lists], seed) for name in structure.planted}
        codes[Code(structure)] = unit_vectors(rng, LISTS, D)
        untrained = {}
        for encoder in structure.encoders:
            code = Code(structure, encoder=encoder)
            before, after = train_autoencoder(encoder, symbols, lists, seen, seed=seed)
            codes[code] = after.codes
            untrained[code] = explained(before.codes, lists, symbols, seen)["slots"]
            found[Measure(code, DECODED)] = float(after.is_decoded[~seen].float().mean())
            found[Measure(code, DECODED_UNTRAINED)] = float(before.is_decoded[~seen].float().mean())
        for code, values in codes.items():
            found |= {Measure(code, model): r2 for model, r2 in explained(values, lists, symbols, seen).items()}
        for code, r2 in untrained.items():
            found[Measure(code, UNTRAINED)] = r2
            found[Measure(code, GAIN)] = found[Measure(code, "slots")] - r2
    return found


def _planted(name: str, items: Float[Tensor, "list place d"], seed: int) -> Float[Tensor, "list d"]:
    if name == "products":
        return Convolution(D, 1).pair(*items.unbind(1))
    kinds: dict[str, type[Mechanism]] = {"sum": Sum, "slots": Slots, "tree": Tree}
    return kinds[name](D, items.shape[1], seed=seed).bind(items)


def explained(
    codes: Float[Tensor, "list d"],
    lists: Int[Tensor, "list place"],
    symbols: Float[Tensor, "symbol d"],
    seen: Bool[Tensor, " list"],
) -> dict[str, float]:
    """Each model's R² on the lists that are not `seen`. `symbols` are the vectors that `lists` index."""
    centred = (codes - codes.mean(0)).double()
    places = one_hot(lists, len(symbols)).double()
    vectors = symbols[lists].double()
    sibling_products = (vectors[:, ::2, :, None] * vectors[:, 1::2, None, :]).flatten(1)
    designs = {
        "sum": places.sum(1),
        "slots": places.flatten(1),
        "products": torch.cat([places.flatten(1), sibling_products], 1),
    }
    weights = {name: fitted(columns[seen], centred[seen]) for name, columns in designs.items()}
    predictions = {name: designs[name][~seen] @ weights[name] for name in designs}
    if lists.shape[1] == 4:  # in a tree, one map turns the left subtree's two slots into the right one's
        effects = weights["slots"].unflatten(0, (4, -1))
        means = effects.mean(1, keepdim=True)
        left, right = (effects - means).flatten(0, 1).chunk(2)
        predictions["tree"] = designs["slots"][~seen] @ torch.cat([left, left @ fitted(left, right)]) + means.sum(0)
    unseen = centred[~seen]
    return {
        name: float(1 - (unseen - predictions[name]).square().sum() / unseen.square().sum())
        for name in MODELS
        if name in predictions
    }


def verdict(found: Estimates, code: Code) -> str:
    """The simplest model within 0.03 of the best, if the best explains half of the variance."""
    scores = {model: float(found[Measure(code, model)].mean) for model in MODELS if Measure(code, model) in found}
    best = max(scores.values())
    return next(model for model, score in scores.items() if score > best - 0.03) if best > 0.5 else "none"


def _report(found: Estimates) -> Report:
    controls = [Code(structure, planted=name) for structure in STRUCTURES for name in (*structure.planted, None)]
    verdicts = {code: verdict(found, code) for code in LEARNT + controls}
    findings = [
        f"{code}: {verdicts[code]}. R² is {found[Measure(code, 'slots')]} for slots and "
        f"{found[Measure(code, 'sum')].mean:.2f} for a sum; {found[Measure(code, DECODED)].mean:.2f} of held-out "
        f"symbols are decoded. Before training, slots explain {found[Measure(code, UNTRAINED)].mean:.2f}; the gain is "
        f"{found[Measure(code, GAIN)]}."
        for code in LEARNT
    ]
    findings.append("Controls: " + "; ".join(f"{code} → {verdicts[code]}" for code in controls) + ".")
    rows = as_table(found, "code", verdicts, (DECODED, DECODED_UNTRAINED, *MODELS, UNTRAINED, GAIN))
    table = [row | {"verdict": name} for row, name in zip(rows, verdicts.values(), strict=True)]
    claims = [
        Claim(
            f"Training leads an autoencoder of {structure.name} to slots, even from far away.",
            "The held-out R² of slots after training, less that before",
            found[Measure(Code(structure, encoder=Encoder.ROUGH), GAIN)],
            least=0.05,
        )
        for structure in STRUCTURES
    ]
    return Report(
        headline={"verdicts": verdicts}, claims=claims, findings=findings, tables={SCORES: table}, arrays=found
    )


def _figures(result: Result) -> Iterator[go.Figure]:
    rows = [{name: row[name] for name in ("code", *MODELS)} for row in result.tables[SCORES]]
    yield table_bars(rows, "Held-out R² of each model")


STUDY = register_study(
    toy_composition,
    title="The mechanism that small autoencoders learn",
    figures=_figures,
    paper=f"{PAPER}, section 6",
    suite=SUITE,
    place=4,
)
