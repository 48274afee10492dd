"""How much each mechanism can hold."""

from collections.abc import Iterator
from typing import Unpack

import plotly.graph_objects as go
import torch
from torch import Generator, Tensor

from vlmlens import plots
from vlmlens.composition import mechanisms
from vlmlens.composition.replicates import replicated
from vlmlens.composition.sampling import draw_seed, unit_vectors
from vlmlens.runs.result import Result
from vlmlens.runs.run import Run
from vlmlens.runs.study import Options, Study

FEATURES, LISTS = 128, 50
KINDS = [getattr(mechanisms, name) for name in mechanisms.__all__ if name != "Mechanism"]
CENTRE = {"dimension": 64, "active features": 2, "items": 4}
SWEEPS = {"dimension": [16, 32, 64, 128, 256], "active features": [1, 2, 4, 8, 16], "items": [1, 2, 4, 8, 16]}


def read_back(kind: type[mechanisms.Mechanism], d: int, active: int, items: int, rng: Generator) -> tuple[float, float]:
    """The share of features read back in their place; and the same from another list's code."""
    features, mechanism = unit_vectors(rng, FEATURES, d), kind(d, items, seed=draw_seed(rng))
    chosen = torch.rand(LISTS, items, FEATURES, generator=rng).topk(active).indices
    guessed = (mechanism.read(mechanism.bind(features[chosen].sum(-2))) @ features.T).topk(active).indices
    right, null = (
        (own[..., None] == chosen[..., None, :]).any(-1).float().mean() for own in (guessed, guessed.roll(1, 0))
    )
    return float(right), float(null)


def capacity(**options: Unpack[Options]) -> Result:
    """Measure how well each mechanism reads back, against dimension, sparsity and number of items.

    An item is the sum of a few of 128 random features. A list of items is bound and read back, and each place's
    strongest features are compared with its own. One quantity varies at a time, about 64 dimensions, 2 active
    features and 4 items. A trial is one draw of features and maps, with 50 lists. The null control reads another
    list's code. Codes differ in size, so the table gives that too: outer products and multi-token codes win by
    using more numbers.
    """

    def experiment(rng: Generator) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for kind in KINDS:
            for varied, values in SWEEPS.items():
                scores = torch.tensor([read_back(kind, *(CENTRE | {varied: x}).values(), rng) for x in values])  # type: ignore[call-arg, arg-type]
                found |= {f"{kind.__name__}, {varied}": scores[:, 0], f"{kind.__name__}, {varied}, null": scores[:, 1]}
        return found

    with Run(STUDY, None, options, trials=(10, 50)) as run:
        found, middle = replicated(run, "lists", run.trials, experiment), SWEEPS["dimension"].index(CENTRE["dimension"])
        accuracy = {kind.__name__: found[f"{kind.__name__}, dimension"][middle] for kind in KINDS}
        table = [
            {
                "mechanism": name,
                "numbers in the code": kind(64, 4).bind(torch.zeros(4, 64)).numel(),
                "read back": accuracy[name],
                "null control": found[f"{name}, dimension, null"][middle],
            }
            for name, kind in zip(accuracy, KINDS, strict=True)
        ]
        return run.finish(
            headline={f"accuracy_{name}": value for name, value in accuracy.items()},
            findings=[
                f"{row['mechanism']} reads back {row['read back']} from {row['numbers in the code']} numbers."
                for row in table
            ],
            tables={f"At 64 dimensions, 2 active features and 4 items (chance is {2 / FEATURES:.3f})": table},
            arrays=found,
        )


def _figures(result: Result) -> Iterator[go.Figure]:
    for varied, values in SWEEPS.items():
        series = {kind.__name__: result.interval(f"{kind.__name__}, {varied}") for kind in KINDS}
        figure = plots.curves(
            series, x=values, x_title=varied, y_title="read back", title=f"Read-back against {varied}"
        )
        yield figure.update_xaxes(type="log", tickvals=values)


STUDY = Study(capacity, "Read-back accuracy of each mechanism", _figures)
