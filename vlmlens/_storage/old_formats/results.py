"""Saved results of formats 1 and 2. Each kind had its own layout, under a note that was named after it."""

import json
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from vlmlens._conversion import labels
from vlmlens._storage.files import StoredTensors
from vlmlens._storage.old_formats.inputs import old_inputs
from vlmlens._storage.values import built

Tensors = dict[str, Tensor]
About = Any  # the note, as JSON

_UNKNOWN_MODEL = {"name": "", "family": "unknown", "sizes": [], "sample": []}


def upgraded_class(stored: StoredTensors) -> str | None:
    """The name of today's class for an old file."""
    for note, (class_name, _) in _KINDS.items():
        if note in stored.notes:
            has_labels = note == "activations" and json.loads(stored.notes[note])["labels"] is not None
            return "ClassMeans" if has_labels else class_name
    return None


def upgraded(stored: StoredTensors) -> Any:
    (note,) = _KINDS.keys() & stored.notes
    class_name, fields_in = _KINDS[note]
    about = json.loads(stored.notes[note])
    identity = _identity(about)
    result = built(class_name, identity=identity, **fields_in(stored.tensors, about))
    if upgraded_class(stored) == "ClassMeans":
        return built("ClassMeans", identity=identity, labels=tuple(labels(about["labels"])), means=result)
    return result


def without_folders(model_name: str) -> str:
    """A checkpoint's whole path was stored as its name. A name on the Hub has one slash."""
    parts = re.split(r"[/\\]", model_name.rstrip("/"))
    return parts[-1] if len(parts) > 2 or parts[0] in ("", ".", "..", "~") else model_name


def _identity(about: About) -> Any:
    model: Any = about.get("model", _UNKNOWN_MODEL) if isinstance(about, dict) else _UNKNOWN_MODEL
    return built("ModelIdentity", **model | {"name": without_folders(model["name"])})


def _pairs(lists: list[list[int]] | None) -> tuple[tuple[int, ...], ...] | None:
    return tuple(map(tuple, lists)) if lists else None


def _intervals(tensors: Tensors, about: About, **axes: list[Any]) -> dict[str, Any]:
    return {
        name: built("Interval", n=n, axes=axes or None, **{x: tensors[f"{name}.{x}"] for x in ("mean", "low", "high")})
        for name, n in about["scores"].items()
    }


def _activations(tensors: Tensors, about: About) -> dict[str, Any]:
    return {
        "values": tensors["values"],
        "activation": about["activation"],
        "layers": tuple(about["layers"]),
        "counts": tensors.get("counts"),
        "averaged": about.get("averaged", True),
        "listed_as": about.get("listed_as"),
        "shapes": _pairs(about.get("shapes")),
    }


def _sweep(tensors: Tensors, about: About, depth: int = 0) -> dict[str, Any]:
    own = about[depth]
    has_exact = depth + 1 < len(about)
    return own | {
        "scores": tensors[f"scores {depth}"],
        "baseline": tensors[f"baseline {depth}"],
        "absent": tensors.get(f"absent {depth}"),
        "axes": {name: labels(entries) for name, entries in own["axes"]},
        "scored": own["scored"]
        and [built("ScoredTokens", texts=a, ids=b, after=c, after_ids=d) for a, b, c, d in own["scored"]],
        "exact": built("Sweep", identity=_identity({}), **_sweep(tensors, about, depth + 1)) if has_exact else None,
    }


def _lens(tensors: Tensors, about: About) -> dict[str, Any]:
    found = {name: tensors[name] for name in ("tokens", "probabilities", "columns")}
    method = about.get("method", "logit lens")
    return {**found, "layers": tuple(about["layers"]), "inputs": old_inputs(tensors, about["inputs"]), "method": method}


def _saliency(tensors: Tensors, about: About) -> dict[str, Any]:
    found = {name: tensors.get(name) for name in ("scores", "patch_scores", "unexplained")}
    return found | about | {"inputs": old_inputs(tensors, about["inputs"])}


def _circuit(tensors: Tensors, about: About) -> dict[str, Any]:
    units = built(
        "Units", kind=built("UnitKind", name=about["kind"].upper()), wiring=built("Wiring", **about["wiring"])
    )
    return {**tensors, "_among": units}


def _feature_circuit(tensors: Tensors, about: About) -> dict[str, Any]:
    """The file does not say how its features were divided among the autoencoders."""
    scores = tensors["scores"]
    units = built("Units", kind=built("UnitKind", name="FEATURES"), wiring=None, checksum=about["notes"]["saes"])
    members = scores.argsort(descending=True, stable=True)[: about["notes"]["size"]]
    return {"_among": units, "members": members, "scores": scores[None]}


def _subspace(tensors: Tensors, about: About) -> dict[str, Any]:
    notes = about["notes"]
    scores = _intervals(tensors, about)
    by_swap = {part: {swap: scores[f"{part} {swap}"] for swap in notes["swaps"]} for part in ("accuracy", "gain")}
    return {"basis": tensors["basis"], "held_out": notes["held_out"], "site": notes["site"], **by_swap}


def _steering_vector(tensors: Tensors, about: About) -> dict[str, Any]:
    notes = about["notes"]
    by_layer = {"layer": notes["layers"]} if "separation" in about["scores"] else {}
    return {
        "values": built("Activations", identity=_identity(about), **_activations(tensors, notes)),
        "scores": _intervals(tensors, about, **by_layer),
        "heads": _pairs(notes["heads"]),
        "fitted_rows": frozenset(notes["fitted_rows"]),
        "where": built("Selector", label=notes["where"]),
        "keep_norm": notes["keep_norm"],
        "_depth": notes["depth"],
    }


def _steering_sweep(tensors: Tensors, about: About) -> dict[str, Any]:
    notes = about["notes"]
    texts = {built("Dose", layer=layer, strength=strength): rows for (layer, strength), rows in notes["texts"]}
    chosen = built("Dose", layer=notes["chosen"][0], strength=notes["chosen"][1])
    scores = _intervals(tensors, about, layer=notes["layers"], strength=notes["strengths"])
    return notes | scores | {"texts": texts, "chosen": chosen}


def _linear_lens(tensors: Tensors, about: About) -> dict[str, Any]:
    layers = about["notes"]["layers"]
    found = {"matrices": tensors["matrices"], "biases": tensors["biases"], "name": about["notes"]["name"]}
    return found | {"layers": tuple(layers), "divergence": _intervals(tensors, about, layer=layers)}


def _autoencoder(tensors: Tensors, about: About) -> dict[str, Any]:
    notes = about["notes"]
    scores = _intervals(tensors, about)
    parts = "explained_variance", "loss_recovered", "active_features"
    where = built("Selector", label=notes["where"])
    return {
        "config": notes["config"],
        "weights": tensors,
        "site": built("Site", activation=notes["activation"], layers=notes["layers"], where=where),
        "quality": {name: built("Quality", **{x: scores[f"{name} {x}"] for x in parts}) for name in notes["compared"]},
        "frequency": tensors["frequency"],
        "largest": tensors["largest"],
        "n_tokens": notes["n_tokens"],
    }


_KINDS: dict[str, tuple[str, Callable[[Tensors, About], dict[str, Any]]]] = {
    "activations": ("Activations", _activations),
    "sweep": ("Sweep", _sweep),
    "lens": ("Lens", _lens),
    "direct effects": ("DirectEffects", lambda tensors, about: tensors),
    "saliency": ("Saliency", _saliency),
    "circuit": ("Circuit", _circuit),
    "feature circuit": ("Circuit", _feature_circuit),
    "subspace": ("Subspace", _subspace),
    "steering vector": ("SteeringVector", _steering_vector),
    "steering sweep": ("SteeringSweep", _steering_sweep),
    "linear lens": ("LinearLens", _linear_lens),
    "sparse autoencoder": ("TrainedSae", _autoencoder),
}
