"""Section 6: feature multiplicity in a real dictionary."""

import re
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor
from torch.nn.functional import normalize, one_hot

from vlmlens import HookedVLM, Site, at, collect
from vlmlens._stimuli.rates import LEAST_RATE
from vlmlens.analysis import Interval, difference, proportion
from vlmlens.composition._measures import IN_THE_MODEL, Estimates, Measure, as_table, every_table_as_bars
from vlmlens.composition._replicates import PAPER, SUITE, spread_layers
from vlmlens.composition._sampling import orthogonal, seeded
from vlmlens.composition.detectors import learn_dictionary
from vlmlens.runs import Claim, NotApplicableError, Options, Report, Result, Run, register_study
from vlmlens.tasks import Lab, generator

WORDS, LENGTH, STEPS = 128, 25, 200
FOLDS, _FEWEST_WORDS = 8, 24
_SPARSITY, _RIDGE, _MATCHES_A_WORD = 0.05, 0.1, 0.5
_REQUEST = "List some words."
CURRENT, REDUNDANT = "words with an atom", "words with two atoms"
MAPPED, AS_IT_IS, SHUFFLED = "twin found by the map", "twin found with no map", "twin found, map of shuffled pairs"
QUANTITIES = (CURRENT, REDUNDANT, MAPPED, AS_IT_IS, SHUFFLED)

States = Float[Tensor, "sample d"]
Atoms = Float[Tensor, "word d"]


class Data(StrEnum):
    REAL = "the model's states"
    ECHO = "planted echo"
    UNRELATED = "planted unrelated twins"


class Row(NamedTuple):
    layer: int
    data: Data

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.data}"


class Words(NamedTuple):
    """For each sample, the number of its own word and of the one before it."""

    current: Int[Tensor, " sample"]
    previous: Int[Tensor, " sample"]


def multiplicity(model: HookedVLM | Lab | None = None, **options: Unpack[Options]) -> Result:
    """Learn a dictionary on the model's states, and ask whether one linear map pairs its redundant features.

    The model reads random lists of 128 common words, with no picture; a trial is a list. A dictionary of three atoms a
    word is learnt on the residual stream, without labels. A word is redundant if one atom fires when it is the current
    word, and another when it is the word before: these are twins. The paper predicts that one matrix A turns each atom
    into its twin. So a map is fitted to seven eighths of the twins, and each held-out atom must pick out its own among
    the other held-out ones. Every word is held out once.

    The controls use no map, or one fitted to shuffled twins. Two planted sets of states go through the same steps. Both
    keep the model's own mean vector for each current word, and its own noise. One adds a rotated copy of the previous
    word's vector, and shows how well a true echo can be found; the other adds an unrelated vector.
    """
    if model is None:
        raise NotApplicableError("The multiplicity study needs a model; the echo study is its synthetic form.")
    lab = Lab.of(model, options)
    layers = sorted({max(1, layer) for layer in spread_layers(lab, (0.07, 0.25))})
    words = common_words(lab.model)
    with Run(STUDY, lab.model, options, trials=(320, 1280)) as run:
        numbers = [generator(run.seed, "words", index).integers(len(words), size=LENGTH) for index in range(run.trials)]
        lists = torch.tensor(np.array(numbers))

        def record(chunk: range) -> dict[str, Tensor]:
            texts = [" ".join(["Here:", *(words[word] for word in lists[index])]) for index in chunk]
            inputs = lab.model.prepare([_REQUEST] * len(chunk), prefill=texts)
            return {
                "states": collect(
                    lab.model, inputs, Site("resid_pre", layers=layers, where=at.all[1 - LENGTH :])
                ).values
            }

        states = run.stage("record", run.trials, record, batch=32)["states"]
        labels = Words(lists[:, 1:].flatten(), lists[:, :-1].flatten())
        rows = [Row(layer, data) for layer in layers for data in Data]

        def search(chunk: range) -> dict[str, Any]:
            found = []
            for layer, data in (rows[index] for index in chunk):
                samples = states[:, layers.index(layer)].flatten(0, 1).float()
                found.append(twins_found(_as_data(samples, labels, data, seeded(run.seed)), labels, run.seed))
            return {quantity: [each[quantity].tolist() for each in found] for quantity in QUANTITIES}

        hits = run.stage("dictionaries", len(rows), search, batch=1, given=run.trials)
        found = {Measure(row, name): proportion(hits[name][n]) for n, row in enumerate(rows) for name in QUANTITIES}
        return run.finish(_report(found, rows, words))


def common_words(model: HookedVLM) -> list[str]:
    """The vocabulary's first lower-case words of one token, which are among its commonest."""
    vocabulary = model._prompter.vocabulary
    spelt = ((token, vocabulary.decode([token]).strip()) for token in range(len(model.tokenizer)))
    whole = (
        word
        for token, word in spelt
        if re.fullmatch(r"[a-z]{4,}", word) and vocabulary.encode_after("a", f" {word}") == [token]
    )
    words = list(islice(whole, WORDS))
    if len(words) < _FEWEST_WORDS:
        raise NotApplicableError(f"This study needs {_FEWEST_WORDS} words of one token; this model has {len(words)}.")
    return words


def _as_data(states: States, words: Words, data: Data, rng: Generator) -> States:
    standard = (states - states.mean(0)) / states.std(0).clamp(min=1e-6)
    if data == Data.REAL:
        return standard
    current, previous = (_means_by_word(standard, each) for each in words)
    noise = standard - current[words.current] - previous[words.previous]
    echoes = current @ orthogonal(rng, states.shape[1]) * 0.5
    if data == Data.UNRELATED:
        echoes = echoes[torch.randperm(len(echoes), generator=rng)]
    return current[words.current] + echoes[words.previous] + noise[torch.randperm(len(noise), generator=rng)]


def _means_by_word(states: States, words: Int[Tensor, " sample"]) -> Atoms:
    members = one_hot(words, WORDS).float()
    return members.T @ states / members.sum(0).clamp(min=1)[:, None]


def twins_found(states: States, words: Words, seed: int) -> dict[str, Bool[Tensor, " word"]]:
    """Which words have atoms; and among those with twins, which are paired rightly when held out."""
    seen = words.current.unique()
    dictionary = learn_dictionary(states, 3 * len(seen), sparsity=_SPARSITY, steps=STEPS, seed=seed)
    activity = normalize(dictionary.codes - dictionary.codes.mean(0), dim=0)
    members = [(each[:, None] == seen).float() for each in words]
    current, previous = ((normalize(x - x.mean(0), dim=0).T @ activity).max(1) for x in members)
    has_atom = current.values > _MATCHES_A_WORD
    has_twins = has_atom & (previous.values > _MATCHES_A_WORD) & (current.indices != previous.indices)
    first = dictionary.atoms[current.indices[has_twins]]
    second = dictionary.atoms[previous.indices[has_twins]]
    return {CURRENT: has_atom, REDUNDANT: has_twins} | _paired(first, second, seeded(seed))


def _paired(first: Atoms, second: Atoms, rng: Generator) -> dict[str, Bool[Tensor, " word"]]:
    found = {name: torch.zeros(0, dtype=torch.bool) for name in (MAPPED, AS_IT_IS, SHUFFLED)}
    if len(first) < 2 * FOLDS:  # a held-out atom would have no rival
        return found
    fold = torch.randperm(len(first), generator=rng) % FOLDS
    for held_out in (fold == number for number in range(FOLDS)):
        x, y = (atoms - atoms[~held_out].mean(0) for atoms in (first, second))
        seen = x[~held_out]
        weights = torch.linalg.solve(seen @ seen.T + _RIDGE * torch.eye(len(seen)), seen @ x[held_out].T).T
        guesses = {
            MAPPED: weights @ y[~held_out],
            AS_IT_IS: x[held_out],
            SHUFFLED: weights @ y[~held_out][torch.randperm(len(seen), generator=rng)],
        }
        for name, guess in guesses.items():
            nearest = (guess @ normalize(y[held_out], dim=1).T).argmax(1)
            found[name] = torch.cat([found[name], nearest == torch.arange(len(guess))])
    return found


def _report(found: Estimates, rows: list[Row], words: list[str]) -> Report:
    table = as_table(found, "where", rows, QUANTITIES)
    real = [row for row in rows if row.data == Data.REAL]
    return Report(
        headline={
            "layers": [row.layer for row in real],
            "redundant": [found[Measure(row, REDUNDANT)].mean for row in real],
            "paired": [found[Measure(row, MAPPED)].mean for row in real],
        },
        claims=[
            Claim(
                f"In layer {row.layer}, a word's feature has an echo, which one linear map finds.",
                "The share of held-out twins that the map pairs, less the share for a map of shuffled twins",
                difference(found[Measure(row, MAPPED)], found[Measure(row, SHUFFLED)]),
                least=LEAST_RATE,
            )
            for row in real
        ],
        about=f"random lists of {len(words)} words",
        findings=[f"{row['where']}: {row[REDUNDANT]} of words have twin atoms. {_pairing(row)}" for row in table],
        tables={IN_THE_MODEL: table},
        arrays=found,
        records={"words": words},
    )


def _pairing(row: dict[str, Interval]) -> str:
    if not row[MAPPED].n:
        return "That is too few to test a map."
    return (
        f"The map pairs {row[MAPPED]} of held-out ones; no map, {row[AS_IT_IS].mean:.2f}; a map of shuffled twins, "
        f"{row[SHUFFLED].mean:.2f}."
    )


STUDY = register_study(
    multiplicity,
    title="Redundant features in a real dictionary",
    figures=every_table_as_bars,
    paper=f"{PAPER}, section 6",
    suite=SUITE,
    place=10,
)
