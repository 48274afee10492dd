"""What the model needs to know of a family, and the register of families."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

from jaxtyping import Bool, Float
from torch import Tensor, nn

from vlmlens.inputs.prompts import ImageLayout, Pixels


class UnsupportedModelError(ValueError):
    """The checkpoint needs something that vlmlens does not implement."""


class Adapter(ImageLayout, Protocol):
    """One model family. Subclass `vlmlens_adapters.BaseAdapter`, which has defaults for most of this."""

    hf: Any
    """The transformers model."""
    decoder_types: tuple[str, ...]
    """The `text_config.model_type`s known to be pre-norm, SiLU-gated, rotate-half decoders."""
    extra: tuple[str, str] | None
    """A package that the processor imports, and the vlmlens extra that installs it."""
    n_deepstack: int
    """How many of the first decoder layers have further image features added after them."""

    def __init__(self, hf: Any, processor: Any) -> None: ...

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each tower block that reaches the decoder, with its attention's output projection."""

    def tower_shape(self) -> tuple[int, int]:
        """The tower's number of heads, and its width."""

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        """Several images as one call to `embed`."""

    def real_patches(self, pixels: Pixels) -> Bool[Tensor, " patch"] | None:
        """Which entries of the tower's flattened sequence are not padding; None if all."""

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        """Run the tower and projector. Stream 0 replaces the placeholders; the rest are DeepStack's."""


_registered: dict[str, type[Adapter]] = {}


def register_adapter(model_type: str, adapter: type[Adapter]) -> None:
    """Load checkpoints whose `config.json` has this `model_type` through `adapter`."""
    _registered[model_type] = adapter


def one_tile_processor(adapter: Adapter) -> Any:
    """A processor that shows each image as one tile, if the family has a way to."""
    processor = copy.copy(adapter.processor)
    if hasattr(adapter, "one_tile_image_processor"):
        processor.image_processor = adapter.one_tile_image_processor()
        return processor
    if not getattr(processor.image_processor, "do_image_splitting", False):
        return adapter.processor
    processor.image_processor = copy.copy(processor.image_processor)
    processor.image_processor.do_image_splitting = False
    # transformers also files loading options with the tokenizer, and lets those win.
    processor.tokenizer = copy.copy(processor.tokenizer)
    processor.tokenizer.init_kwargs = processor.tokenizer.init_kwargs | {"do_image_splitting": False}
    return processor


def adapter_for(model_type: str | None) -> type[Adapter]:
    from vlmlens_adapters import ADAPTERS  # here, because adapters import transformers' model code

    known: dict[str, type[Adapter]] = {**ADAPTERS, **_registered}
    if model_type not in known:
        raise UnsupportedModelError(
            f"The model type {model_type!r} is not supported. vlmlens needs a decoder that reads images as "
            f"tokens, not through cross-attention, and has adapters for: {', '.join(sorted(known))}. "
            "`register_adapter` adds another."
        )
    return known[model_type]
