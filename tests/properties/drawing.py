"""Random cases. Each part comes twice: as vlmlens is told it, and as plain code for the oracle."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, picture
from vlmlens import Site, at

ACTIVATIONS = ["resid_pre", "resid_post", "attn_out", "mlp_out", "mlp_post", "z", "q", "k", "v"]
TEXTS = [TEXT, "Describe the object.", "what color is there in the image"]
STEMS = [STEM, "there is a red square, a", "The red square is left of a"]
SIZES = [(70, 50), (40, 40), (50, 90)]
WORDS = ["red", "blue", "green", "purple", "yellow star"]  # the last two take several tokens


class Prompt(NamedTuple):
    images: list
    text: str
    prefill: str


class Tokens(NamedTuple):
    """One row as the oracle sees it, without padding."""

    row: int
    ids: list[int]  # the prompt's
    is_image: list[bool]
    length: int  # with any answer or generated tokens


class Where(NamedTuple):
    ours: Callable  # of the rows that are run
    columns: Callable[[Tokens], list[int]]


@dataclass
class Case:
    rng: random.Random
    plain: object
    model: object
    base: list[Prompt] = field(init=False)
    source: list[Prompt] = field(init=False)

    def __post_init__(self):
        rng = self.rng
        self.generator = torch.Generator().manual_seed(rng.randrange(2**31))
        self.base = []
        self.source = []
        for _ in range(rng.choice([1, 2, 2, 3])):
            sizes = [rng.choice(SIZES) for _ in range(rng.choice([1, 1, 1, 2]))]
            text = rng.choice(TEXTS)
            prefill = rng.choice(STEMS)
            self.base.append(Prompt([picture(rng.randrange(2), size) for size in sizes], text, prefill))
            self.source.append(Prompt([picture(2 + rng.randrange(2), size) for size in sizes], text, prefill))
        self.is_encoded = rng.random() < 0.5
        self.memory = rng.choice([None, 1, 3e5, 4_000_000])
        self.activation = rng.choice([name for name in ACTIVATIONS if self.plain.layers_with(name)])
        self.verb = rng.choice([*VERBS, "patch", "patch", "zero"])  # these also make sweeps
        if self.verb == "knock_out":
            self.activation = "z"
        self.selector_name = rng.choice(["last", "phrase", "indices"] if self.verb == "knock_out" else list(SELECTORS))
        self.where = SELECTORS[self.selector_name](self)
        self.metric_name = rng.choice(METRICS)
        self.answers, self.rivals = zip(*(rng.sample(WORDS, 2) for _ in self.base), strict=True)

        self.layers = self._layers_alike()
        *heads, self.width = self.shapes[self.layers[0]]
        self.n_heads = heads[0] if heads else None
        self.heads = None
        if self.n_heads and rng.random() < 0.7:
            self.heads = {
                layer: rng.sample(range(self.n_heads), min(self.n_heads, rng.choice([1, 1, 2])))
                for layer in self.layers
            }
        self.vector = torch.randn(self.width, generator=self.generator)
        self.basis = torch.randn(3, self.width, generator=self.generator)
        self.strengths = [rng.uniform(-2, 2) for _ in self.base]

    def _layers_alike(self):
        """One layer or two, in which the activation has the same shape."""
        self.shapes = [
            None if x is None else x.shape[2:] for x in self.plain.record(self.plain.encode(), self.activation)
        ]
        candidates = self.plain.layers_with("q" if self.verb == "knock_out" else self.activation)
        shape = self.shapes[self.rng.choice(candidates)]
        alike = [layer for layer in candidates if self.shapes[layer] == shape]
        return sorted(self.rng.sample(alike, min(len(alike), self.rng.choice([1, 1, 2]))))

    def contained(self, values):
        """The same values, in one of the containers that users bring."""
        values = list(values)
        kinds = [list, tuple, np.array, pd.Series] + ([] if isinstance(values[0], str) else [torch.tensor])
        return self.rng.choice(kinds)(values)

    def prepared(self, prompts, rows):
        images, texts, prefills = zip(*(prompts[row] for row in rows), strict=True)
        inputs = self.model.prepare(self.contained(texts), list(images), prefill=self.contained(prefills))
        return self.model.encode(inputs) if self.is_encoded else inputs

    def site(self, rows):
        where = self.where.ours(rows)
        if self.heads is None:
            layers = self.rng.choice([self.layers, [layer in self.layers for layer in range(4)]])
            return Site(self.activation, layers=self.contained(layers), where=where)
        pairs = [(layer, head) for layer, heads in self.heads.items() for head in heads]
        return Site(self.activation, heads=self.rng.choice([list, np.array, torch.tensor])(pairs), where=where)

    def edit(self, rows):
        return VERBS[self.verb](self, self.site(rows), rows)

    def metric(self, rows):
        answers = self.contained(self.answers[row] for row in rows)
        rivals = self.contained(self.rivals[row] for row in rows)
        tokens = torch.tensor(list(rows)) + 30
        return {
            "logit_diff": lambda: vl.logit_diff(answers, rivals),
            "logit_margin": lambda: vl.logit_margin(answers),
            "answer_logprob": lambda: vl.answer_logprob(answers),
            "kl_divergence": vl.kl_divergence,
            "function": lambda: lambda logits: logits[torch.arange(len(tokens)), -1, tokens],
            "recovery": lambda: vl.recovery(vl.answer_logprob(answers), source=self.prepared(self.source, rows)),
        }[self.metric_name]()

    def __str__(self):
        units = self.heads or self.layers
        return (
            f"{self.model.cfg.family}, {len(self.base)} row(s), {self.verb} of {self.activation} {units} at "
            f"{self.selector_name}, {self.metric_name}, memory {self.memory}"
        )


def _images(tokens):
    return [column for column, is_image in enumerate(tokens.is_image) if is_image]


def _words(tokens):
    return [column for column, is_image in enumerate(tokens.is_image) if not is_image]


def _phrase(case):
    def columns(tokens):
        start = tokens.ids.index(case.plain.token("square")) - 1
        return [start, start + 1]

    return Where(lambda rows: at.text("red square"), columns)


def _indices(case):
    indices = sorted(case.rng.sample(range(-6, 0), 2))
    return Where(lambda rows: case.contained(indices), lambda tokens: [len(tokens.ids) + index for index in indices])


def _each(case):
    counts = [case.rng.randint(1, 5) for _ in case.base]
    return Where(
        lambda rows: at.each([at.prompt[-counts[row] :] for row in rows]),
        lambda tokens: list(range(len(tokens.ids)))[-counts[tokens.row] :],
    )


def _box(case):
    """Boxes are checked against pixels elsewhere. Here a row alone says which tokens they cover."""
    selector = at.image(0) if case.model.adapter.placeless else at.box(12, 10, 30, 28)
    return Where(
        lambda rows: selector,
        lambda tokens: case.prepared(case.base, [tokens.row]).select(selector)[0].nonzero()[:, 0].tolist(),
    )


def _fixed(selector, columns):
    return lambda case: Where(lambda rows: selector, columns)


SELECTORS = {
    "last": _fixed(at.last, lambda tokens: [len(tokens.ids) - 1]),
    "image": _fixed(at.image(), _images),
    "image and last": _fixed(at.image() | at.last, lambda tokens: [*_images(tokens), len(tokens.ids) - 1]),
    "last words": _fixed((~at.image())[-3:], lambda tokens: _words(tokens)[-3:]),
    "prompt": _fixed(at.prompt, lambda tokens: list(range(len(tokens.ids)))),
    "all": _fixed(at.all, lambda tokens: list(range(tokens.length))),
    "phrase": _phrase,
    "indices": _indices,
    "each": _each,
    "box": _box,
}


def _scaled_by_row(case, site, rows):
    scales = torch.tensor([case.strengths[row] for row in rows]).view(-1, *[1] * (3 if case.n_heads else 2))
    return vl.transform(site, lambda x: x.tanh() * scales)


def _knock_out(case, site, rows):
    return vl.knock_out(site.where, at.image(), layers=site.layers, heads=site.heads)


def _patch(case, site, rows):
    source = case.prepared(case.source, rows)
    if case.selector_name != "all" and case.rng.random() < 0.3:
        return vl.patch(site, vl.collect(case.model, source, site))
    return vl.patch(site, source)


def _mean_ablation(case, site, rows):
    every_row = range(len(case.base))
    data = case.prepared(case.source, every_row)
    if rows == every_row:
        return vl.ablate(site, mean=data)
    return vl.ablate(site, mean=vl.collect(case.model, data, case.site(every_row), pool=True))


VERBS = {
    "patch": _patch,
    "zero": lambda case, site, rows: vl.ablate(site),
    "mean": _mean_ablation,
    "add": lambda case, site, rows: vl.add(
        site, case.vector, alpha=case.contained(case.strengths[row] for row in rows)
    ),
    "project_out": lambda case, site, rows: vl.project_out(site, case.vector),
    "swap_subspace": lambda case, site, rows: vl.swap_subspace(site, case.prepared(case.source, rows), case.basis),
    "transform": _scaled_by_row,
    "knock_out": _knock_out,
}
METRICS = ["logit_diff", "logit_margin", "answer_logprob", "kl_divergence", "function", "recovery"]
