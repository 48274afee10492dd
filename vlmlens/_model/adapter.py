"""What the model needs to know of a family, and the register of families."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, Self

from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from vlmlens_adapters import ADAPTERS, BaseAdapter
from vlmlens_adapters.derived import Derived
from vlmlens_adapters.parts import Ends, Layer, UnsupportedModelError
from vlmlens_adapters.text import TextOnly

from vlmlens._inputs.layout import ImageLayout, Pixels
from vlmlens._model.memory import is_out_of_memory


class Adapter(ImageLayout, Protocol):
    """One model family. Subclass `vlmlens_adapters.BaseAdapter`, which has defaults for most of this."""

    hf: Any
    """The transformers model."""
    decoder_types: tuple[str, ...]
    """The `text_config.model_type`s that the tests cover. Any other is compared with transformers as it loads."""
    tower_types: tuple[str, ...]
    """The `vision_config.model_type`s that it knows, or none if there is only one kind."""
    config_features: tuple[str, ...]
    """Config entries that it takes care of, and that would otherwise be refused."""
    one_tile_settings: ClassVar[dict[str, Any]]
    """The image processor's settings under which an image is one tile."""
    extra: tuple[str, str] | None
    """A package that the processor imports, and the vlmlens extra that installs it."""
    n_deepstack: int
    """How many of the first decoder layers have further image features added after them."""

    encodes_in_groups: bool
    """False if the tower is to take one picture at a time."""

    def __init__(self, hf: Any, processor: Any) -> None: ...

    def with_processor(self, processor: Any) -> Self:
        """The same adapter under other settings of the processor."""

    @classmethod
    def for_config(cls, config: Any) -> type[Any]:
        """The adapter for this checkpoint, if its model type is shipped with several towers."""

    def decoder_layer(self, index: int) -> Layer:
        """The parts of one decoder layer."""

    def decoder_ends(self) -> Ends:
        """What the decoder does outside its layers."""

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each tower block that reaches the decoder, with its attention's output projection."""

    def tower_mlp_output(self, block: nn.Module) -> nn.Module | None:
        """The projection that reads the neurons of one of those blocks; None if it has none to show."""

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
    if not issubclass(adapter, BaseAdapter):
        raise TypeError(f"{adapter.__name__} must subclass vlmlens_adapters.BaseAdapter, which has the defaults.")
    _registered[model_type] = adapter


def one_tile_adapter(adapter: Adapter) -> Adapter:
    return adapter.with_processor(_one_tile_processor(adapter))


def _one_tile_processor(adapter: Adapter) -> Any:
    """A processor that shows each image as one tile, if the family has a way to."""
    processor = copy.copy(adapter.processor)
    if hasattr(adapter, "one_tile_image_processor"):
        processor.image_processor = adapter.one_tile_image_processor()
        return processor
    settings = adapter.one_tile_settings
    if all((getattr(processor.image_processor, name, None) or value) == value for name, value in settings.items()):
        return adapter.processor
    processor.image_processor = copy.copy(processor.image_processor)
    vars(processor.image_processor).update(settings)
    # transformers also files loading options with the tokenizer, and lets those win.
    processor.tokenizer = copy.copy(processor.tokenizer)
    processor.tokenizer.init_kwargs = processor.tokenizer.init_kwargs | settings
    return processor


def adapter_of(config: Any) -> type[Adapter]:
    adapter = adapter_for(config.model_type).for_config(config)
    if adapter is Derived and not config.sub_configs and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return TextOnly
    tower = getattr(getattr(config, "vision_config", None), "model_type", None)
    return Derived if adapter.tower_types and tower not in adapter.tower_types else adapter


def adapter_for(model_type: str | None) -> type[Adapter]:
    known: dict[str, type[Adapter]] = {
        **dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, TextOnly),
        **dict.fromkeys(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, Derived),
        **ADAPTERS,
        **_registered,
    }
    if model_type not in known:
        raise UnsupportedModelError(
            f"transformers has no model of the type {model_type!r} that writes text, and vlmlens runs no code from a "
            "checkpoint. If the checkpoint has a version that was converted for transformers, load that: its name "
            "often ends in -hf, as OpenGVLab/InternVL3-2B-hf does."
        )
    return known[model_type]


def is_tested(config: Any) -> bool:
    """Whether the tests cover this wrapper with this decoder."""
    adapter = adapter_of(config)
    return adapter in ADAPTERS.values() and config.get_text_config().model_type in adapter.decoder_types


@contextmanager
def refusing(config: Any) -> Iterator[None]:
    """Whatever goes wrong while an untested model is examined means that it is not built as we expect."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        if is_out_of_memory(error) or (is_tested(config) and not isinstance(error, UnsupportedModelError)):
            raise
        reason = str(error).rstrip(".")
        if not isinstance(error, UnsupportedModelError):
            reason = f"examining it raised {type(error).__name__}: {reason}"
        raise UnsupportedModelError(f"This {config.model_type} model is not supported: {reason}.") from error
