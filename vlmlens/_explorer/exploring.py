"""`explore`: from one row to its page, within a size."""

import json
import math
from collections.abc import Sequence
from pathlib import PurePath

import torch

from vlmlens._conversion import default_device_set_aside, integer, listed, quoted
from vlmlens._edits.changes import Edit
from vlmlens._engine.plan import check_sweepable
from vlmlens._explorer.measuring import N_GUESSES, PageOptions, measured
from vlmlens._explorer.packing import BYTES_A_GUESS, BYTES_A_SHARE, heat_data, prompt_parts, run_data, views_of
from vlmlens._inputs.batch import Inputs
from vlmlens._lenses.logit_lens import Reader, Unembedding
from vlmlens._model.hooked import HookedVLM
from vlmlens._saliency.saliency import DEFAULT_METHOD, method_named
from vlmlens.plots._page import Page, rendered

_LENS_SHARE = 0.2  # of the page's bytes
_AROUND_THE_DATA = 70_000  # bytes of script, styles and text


@default_device_set_aside
def explore(
    model: HookedVLM,
    inputs: Inputs,
    *,
    edit: Edit | None = None,
    method: str = DEFAULT_METHOD,
    lenses: Sequence[Reader] = (),
    max_new_tokens: int = 32,
    max_bytes: int = 20_000_000,
    memory: int | None = None,
) -> Page:
    """Let the model answer one row, and return a page that shows why it wrote each word.

    Args:
        model: The model, with no edits open and no raw hooks.
        inputs: One row with at least one picture or video.
        edit: Also answer under this edit, and show that run beside the plain one.
        method: The saliency method.
        lenses: Tuned lenses, Jacobian lenses or patchscopes to offer beside the logit lens.
        max_new_tokens: The longest answer.
        max_bytes: The page's largest size. To fit, it keeps the maps of only the most telling heads, and reads every
            second or third layer through the lenses. The page says so.
        memory: Bytes to spend on activations. By default, a share of what is free.
    """
    _check(model, inputs, edit)
    limit = integer(max_bytes, "`max_bytes`", minimum=1)
    edits = {"Answer": Edit()} if edit is None else {"Without the edit": Edit(), "With the edit": edit}
    readers = [Unembedding(), *listed(lenses)]
    n_read = int((inputs.image_index >= 0).sum()) + integer(max_new_tokens, "max_new_tokens", minimum=1)
    n_layers = int(_LENS_SHARE * limit / (len(edits) * len(readers) * n_read * N_GUESSES * BYTES_A_GUESS))
    lens_layers = [_spread(reader.layers_in(model), max(1, n_layers)) for reader in readers]
    settings = PageOptions(method_named(method), max_new_tokens, readers, lens_layers, memory)

    runs = {}
    with model.vision.assumed_unchanged(), torch.no_grad():
        encoded = model.encode(inputs)
        for name, change in edits.items():
            with model.edited(change):
                runs[name] = measured(model, inputs if change._touches_tower else encoded, settings)
    cfg = model.cfg
    views = views_of(inputs)
    heat = {name: heat_data(run, views) for name, run in runs.items()}
    data = {
        "model": PurePath(model._name).name,
        "method": settings.method,
        "edit": None if edit is None else repr(edit),
        "nLayers": cfg.n_layers,
        "nHeads": cfg.n_heads,
        "placeless": inputs.rows[0].placeless,
        "views": views,
        "prompt": prompt_parts(inputs),
        "runs": [run_data(run, name, 0, heat[name]) for name, run in runs.items()],
    }
    needed = len(json.dumps(data)) + _AROUND_THE_DATA
    a_head = sum(BYTES_A_SHARE * run.attention[0, 0].numel() + 8 for run in runs.values())
    if needed > limit:
        raise ValueError(f"This page needs {needed:,} bytes before any head's map; raise `max_bytes` from {limit:,}.")
    data["runs"] = [run_data(run, name, int((limit - needed) / a_head), heat[name]) for name, run in runs.items()]
    return rendered("vlmlens._explorer", "assets", "explorer.html", "Why did the model say that?", data=data)


def _check(model: HookedVLM, inputs: Inputs, edit: Edit | None) -> None:
    check_sweepable(model, inputs)
    if len(inputs) != 1 or not inputs.pictures:
        raise ValueError(f"The explorer shows one row with a picture or a video, not {inputs}.")
    if model.edits:
        raise ValueError("The page would show the open edits as the plain model. Pass them as `edit=` instead.")
    if edit is not None and not isinstance(edit, Edit):
        raise TypeError(f"`edit` is an edit, such as ablate(...); not {quoted(edit)}.")


def _spread(layers: list[int], most: int) -> list[int]:
    """Evenly spaced layers, ending with the last."""
    return layers[:: -math.ceil(len(layers) / most)][::-1]
