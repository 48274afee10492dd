"""Where an edit or a recording applies: an activation, some layers or heads, and a selector."""

import difflib
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from vlmlens import at
from vlmlens._conversion import integer, is_mask, listed, plain, quoted, tensor
from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.selectors import Selector, Where, as_selector
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.register import BY_NAME, DEEPSTACK, Activation, Stage
from vlmlens._storage.values import storable

Head = tuple[int, int]  # layer, head


class _FromMask(tuple[Any, ...]):
    """The layers or heads that a mask marks. It keeps the mask's shape, to be checked against a model."""

    shape: tuple[int, ...]


@storable
@dataclass(frozen=True, repr=False)
class Site:
    """An activation such as "z" or "resid_pre", at some positions.

    Give `layers`, or `(layer, head)` pairs as `heads`; with neither, it is every layer. Either may also be a boolean
    mask, `[layer]` or `[layer, head]`. The heads of "k", "rot_k" and "v" are the key-value heads. In an MLP, such as at
    "mlp_post", `neurons` takes `(layer, neuron)` pairs or a mask in the same way.
    """

    activation: str
    _: KW_ONLY
    layers: int | Iterable[int] | None = None
    heads: Iterable[Head] | None = None
    neurons: Iterable[tuple[int, int]] | None = None
    where: Where = at.all

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", _known_activation(plain(self.activation)))
        object.__setattr__(self, "where", as_selector(self.where))
        if sum(named is not None for named in (self.layers, self.heads, self.neurons)) > 1:
            raise ValueError(
                "Give `layers` or `heads` or `neurons`, not both: each head or neuron comes with its layer."
            )
        if self.neurons is not None and not self.kind.has_neurons:
            raise ValueError(f"{self.activation!r} has no neurons; 'mlp_post' has.")
        if self.neurons is not None:
            object.__setattr__(self, "neurons", as_heads(self.neurons, "neuron"))
        if self.heads is not None and not self.has_heads:
            raise ValueError(f"{self.activation!r} has no head axis; give `layers`.")
        if self.heads is not None:
            object.__setattr__(self, "heads", as_heads(self.heads))
        if self.layers is not None:
            object.__setattr__(self, "layers", _as_layers(self.layers))
        if () in (self.layers, self.heads, self.neurons):
            raise ValueError("A site needs at least one layer, head or neuron.")

    @property
    def kind(self) -> Activation:
        return BY_NAME[self.activation]

    @property
    def _selector(self) -> Selector:
        return as_selector(self.where)

    @property
    def has_heads(self) -> bool:
        """Whether this activation has a head axis."""
        return self.kind.has_heads

    @property
    def _in_blocks(self) -> bool:
        """Whether this lies in the decoder's blocks, where a run can resume."""
        return self.kind.stage is Stage.BLOCK

    def hook_name(self, layer: int) -> str:
        """The name of this activation's hook point in one layer."""
        return self.kind.hook_name(integer(layer, "A layer"))

    def n_heads(self, model: HookedVLM, *, layer: int | None = None) -> int:
        """The length of this activation's head axis, in one layer or at most; without one, the model's heads."""
        return self.kind.shape(model.cfg, layer=layer)[0] if self.has_heads else model.cfg.n_heads

    def layers_with_it(self, model: HookedVLM) -> list[int]:
        """The model's layers that have this activation."""
        candidates = range(_deepest(model) if self.kind.has_layers else 1)
        layers = [layer for layer in candidates if self.kind.hook_name(layer) in model.hook_dict]
        if not layers:
            raise ValueError(f"This model has no {self.activation!r}.")
        return layers

    def _named_layers(self, model: HookedVLM) -> list[int]:
        """The layers that `layers` names, or all, whether or not they have this activation."""
        depth = self._depth(model)
        layers: Any = self.layers or range(depth)
        self._check_mask(layers, (depth,))
        return sorted({self._counted_from_zero(layer, depth, "layer") for layer in layers})

    def heads_by_layer(self, model: HookedVLM) -> dict[int, list[int] | None]:
        """The site's layers in order, each with its heads or its neurons, or None for the whole layer."""
        present = self.layers_with_it(model)
        units = self.heads or self.neurons
        if units is None:
            layers = present if self.layers is None else self._named_layers(model)
            return dict.fromkeys(self._if_present(layer, present) for layer in layers)
        depth = self._depth(model)
        self._check_mask(units, (depth, self.kind.shape(model.cfg)[0]))
        named: dict[int, list[int]] = {}
        for layer, unit in units:
            named.setdefault(self._if_present(self._counted_from_zero(layer, depth, "layer"), present), []).append(unit)
        by_layer: dict[int, list[int] | None] = {}
        for layer, numbers in sorted(named.items()):
            count = self.kind.shape(model.cfg, layer=layer)[0]
            by_layer[layer] = [self._counted_from_zero(number, count, self.kind.unit_axis) for number in numbers]
        return by_layer

    def _check_is_whole(self, what: str) -> None:
        if self.neurons is not None:
            raise ValueError(f"{what} takes each token's whole vector, so its site cannot name neurons. Give `layers`.")

    def select(self, inputs: Inputs) -> Bool[Tensor, "batch pos"]:
        """The site's positions in each row, on its activation's own axis."""
        return inputs.select(self.where, axis=self.kind.axis)

    def _depth(self, model: HookedVLM) -> int:
        present = self.layers_with_it(model)
        return len(model.blocks) if self._in_blocks and self.kind is not DEEPSTACK else len(present)

    def _if_present(self, layer: int, present: list[int]) -> int:
        if layer not in present:
            raise ValueError(f"Layer {layer} of this model has no {self.activation!r}; only layers {present} have.")
        return layer

    def _counted_from_zero(self, index: int, count: int, what: str) -> int:
        if not -count <= index < count:
            raise ValueError(f"{self.activation!r} has {what}s 0 to {count - 1} here, so no {what} {index}.")
        return index % count

    def _check_mask(self, units: Any, shape: tuple[int, ...]) -> None:
        if isinstance(units, _FromMask) and units.shape != shape:
            raise ValueError(f"A mask for {self.activation!r} is {list(shape)} here, not {list(units.shape)}.")

    def __repr__(self) -> str:
        units: Any = self.heads or self.neurons or self.layers
        if not units:
            return f"Site({self.activation!r}, where={self.where})"
        name = "heads" if self.heads else "neurons" if self.neurons else "layers"
        which = f"{len(units)} {name}" if len(units) > 4 else f"{name}={list(units)}"
        return f"Site({self.activation!r}, {which}, where={self.where})"


def as_heads(heads: Any, what: str = "head") -> tuple[Head, ...]:
    """`(layer, head)` pairs in any container, or a `[layer, head]` mask."""
    if isinstance(heads, _FromMask):
        return heads
    pairs = listed(heads)
    if is_mask(pairs):
        return _marked(pairs, axes=2)
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"A {what} is a (layer, {what}) pair of integers, not {quoted(pair)}.")
    return tuple((integer(layer, "A layer"), integer(head, f"A {what}")) for layer, head in pairs)


def _as_layers(layers: Any) -> tuple[int, ...]:
    if isinstance(layers, _FromMask):
        return layers
    numbers = listed(layers)
    return _marked(numbers, axes=1) if is_mask(numbers) else tuple(integer(layer, "A layer") for layer in numbers)


def _marked(entries: list[Any], axes: int) -> _FromMask:
    mask = tensor(entries)
    if mask.ndim != axes:
        raise ValueError(f"A mask of layers is [layer], and one of heads [layer, head]; this is {list(mask.shape)}.")
    marked = _FromMask(tuple(place) if axes > 1 else place[0] for place in mask.nonzero().tolist())
    marked.shape = tuple(mask.shape)
    return marked


def _known_activation(name: Any) -> str:
    if name in BY_NAME and BY_NAME[name].is_site:
        return name
    meant = str(name).rpartition("hook_")[2]
    if meant in BY_NAME and BY_NAME[meant].is_map:
        raise ValueError("Attention maps are no site in the decoder: read with `run_with_cache`, cut with `knock_out`.")
    sites = [activation.name for activation in BY_NAME.values() if activation.is_site]
    nearest = difflib.get_close_matches(meant, sites, n=1, cutoff=0)[0]
    raise ValueError(f"There is no activation {name!r}; the nearest is {nearest!r}. All: {', '.join(sites)}.")


def _deepest(model: HookedVLM) -> int:
    return max(len(model.blocks), len(model.vision.blocks))
