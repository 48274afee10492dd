"""What most families share. `vlmlens.Adapter` says what each member means."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float, Int
from PIL.Image import Image
from torch import Tensor, nn

from vlmlens_adapters.decoders import derived_ends, derived_layer
from vlmlens_adapters.geometry import Boxes, ClipLayout, ClipStep, Size, nowhere
from vlmlens_adapters.parts import Ends, Layer

Pixels = dict[str, Tensor]

_MLP_OUTPUTS = ("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj", "feed_forward.down_proj")


class BaseAdapter(ABC):
    """Defaults for a Llama-like decoder behind a CLIP-like tower."""

    decoder_types: tuple[str, ...] = ("llama", "mistral", "qwen2")
    tower_types: tuple[str, ...] = ()
    config_features: tuple[str, ...] = ()
    one_tile_settings: ClassVar[dict[str, Any]] = {"do_image_splitting": False}
    takes_video = False
    stacks_clips = True
    has_chat_turns = True
    pixel_keys: tuple[str, ...] = ("pixel_values",)
    placeless: str | None = None
    extra: tuple[str, str] | None = None
    n_deepstack = 0
    takes_pictures = True
    unverified: frozenset[str] = frozenset()
    encodes_in_groups = True
    prompt_keys: tuple[str, ...] = ()

    def __init__(self, hf: Any, processor: Any) -> None:
        self.hf = hf
        self.processor = processor

    @classmethod
    def for_config(cls, config: Any) -> type["BaseAdapter"]:
        return cls

    def with_processor(self, processor: Any) -> Self:
        other = type(self)(self.hf, processor)
        other.unverified = self.unverified
        return other

    def image_arguments(self, images: Sequence[Image]) -> dict[str, Any]:
        return {"images": [list(images)] if images else None}

    def placeholder_ids(self) -> tuple[int, ...]:
        names = ("image_token_id", "video_token_id") if self.takes_video else ("image_token_id",)
        return tuple(token for name in names if (token := getattr(self.hf.config, name, None)) is not None)

    def decoder_layer(self, index: int) -> Layer:
        return derived_layer(self.hf.get_decoder(), index)

    def decoder_ends(self) -> Ends:
        return derived_ends(self.hf)

    @abstractmethod
    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]: ...

    @abstractmethod
    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes: ...

    @abstractmethod
    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes: ...

    def tower_mlp_output(self, block: nn.Module) -> nn.Module | None:
        modules = dict(block.named_modules())
        return next((modules[name] for name in _MLP_OUTPUTS if name in modules), None)

    def tower_shape(self) -> tuple[int, int]:
        vision = self.hf.config.vision_config
        return vision.num_attention_heads, vision.hidden_size

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        output = processor(text=processor.image_token, images=[[image]], return_tensors="pt")
        return {key: output[key] for key in self.pixel_keys if key in output}

    def clip_pixels(self, output: Pixels) -> Pixels:
        return {key: output[key] for key in self.pixel_keys}

    def clip_step(self, pixels: Pixels, size: Size) -> ClipStep:
        return ClipStep(self.token_boxes(pixels, size), self.patch_boxes(pixels, size))

    def clip_layout(
        self, pixels: Pixels, size: Size, n_frames: int, process: Callable[[list[Image]], Pixels]
    ) -> ClipLayout:
        step = self.clip_step({key: values[:1] for key, values in pixels.items()}, size)
        steps = torch.arange(math.ceil(n_frames / step.n_frames))
        closing = step.n_closing_tokens
        return ClipLayout(
            torch.cat([step.token_boxes.repeat(len(steps), 1), nowhere(closing)]),
            step.patch_boxes.repeat(len(steps), 1),
            torch.cat([steps.repeat_interleave(len(step.token_boxes)), torch.full((closing,), -1)]),
            steps.repeat_interleave(len(step.patch_boxes)),
            step.n_frames,
        )

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        return {key: torch.cat([pixels[key] for pixels in images]) for key in images[0]}

    def real_patches(self, pixels: Pixels) -> Bool[Tensor, " patch"] | None:
        return None

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        parts = self.hf.model.get_image_features(**pixels, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])[None]

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        return torch.arange(len(ids))[None]

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"] | None:
        return None

    def prefix(self, processor: Any, question: str, images: Sequence[Image]) -> Mapping[str, Tensor]:
        raise NotImplementedError("A family without chat turns must say how its prefix is laid out.")


def read_layers(layers: Sequence[Any], config: Any) -> Sequence[Any]:
    """A tower's layers up to the last that the projector reads. Later ones cannot reach the logits."""
    read = torch.tensor(config.vision_feature_layer, device="cpu") % (len(layers) + 1)
    return layers[: int(read.max())]


def runs_of(is_member: Bool[Tensor, " pos"]) -> Int[Tensor, " pos"]:
    """A number for each unbroken run of members, and -1 elsewhere."""
    return torch.where(is_member, (~is_member).cumsum(0), -1)


def encoder_blocks(layers: Sequence[Any]) -> list[tuple[nn.Module, nn.Module]]:
    """The blocks of a CLIP or SigLIP encoder, each with its attention's output projection."""
    return [(layer, layer.self_attn.out_proj) for layer in layers]
