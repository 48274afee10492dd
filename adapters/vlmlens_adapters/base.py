"""What most families share. `vlmlens.model.adapter.Adapter` says what each member means."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from PIL.Image import Image
from torch import Tensor, nn

from vlmlens_adapters.geometry import Boxes, Size

Pixels = dict[str, Tensor]


class BaseAdapter(ABC):
    """Defaults for a Llama-like decoder behind a CLIP-like tower."""

    decoder_types: tuple[str, ...] = ("llama", "mistral", "qwen2")
    pixel_keys: tuple[str, ...] = ("pixel_values",)
    placeless: str | None = None
    extra: tuple[str, str] | None = None
    n_deepstack = 0

    def __init__(self, hf: Any, processor: Any) -> None:
        self.hf = hf
        self.processor = processor

    @abstractmethod
    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]: ...

    @abstractmethod
    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes: ...

    @abstractmethod
    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes: ...

    def tower_shape(self) -> tuple[int, int]:
        vision = self.hf.config.vision_config
        return vision.num_attention_heads, vision.hidden_size

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        output = processor(text=processor.image_token, images=[[image]], return_tensors="pt")
        return {key: output[key] for key in self.pixel_keys if key in output}

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        return {key: torch.cat([pixels[key] for pixels in images]) for key in images[0]}

    def real_patches(self, pixels: Pixels) -> Bool[Tensor, " patch"] | None:
        return None

    def embed(self, pixels: Pixels) -> Float[Tensor, "stream token d_model"]:
        parts = self.hf.model.get_image_features(**pixels, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])[None]

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        return torch.arange(len(ids))[None]


def encoder_blocks(layers: Sequence[Any]) -> list[tuple[nn.Module, nn.Module]]:
    """The blocks of a CLIP or SigLIP encoder, each with its attention's output projection."""
    return [(layer, layer.self_attn.out_proj) for layer in layers]
