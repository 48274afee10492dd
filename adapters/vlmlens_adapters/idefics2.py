"""Idefics2: each crop keeps its aspect ratio, and a perceiver sums it up in a fixed number of latents."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import ProcessorMixin

from vlmlens_adapters.base import BaseAdapter, Pixels, encoder_blocks
from vlmlens_adapters.geometry import Boxes, Frame, Size, nowhere, patch_grid, whole


class Idefics2(BaseAdapter):
    pixel_keys = ("pixel_values", "pixel_attention_mask")
    placeless = (
        "Idefics2's image tokens are perceiver latents, each of which reads the whole picture, "
        "so no token belongs to a place"
    )

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return encoder_blocks(self.hf.model.vision_model.encoder.layers)

    def pixels(self, processor: ProcessorMixin, image: Image, *, alone: bool) -> Pixels:
        pixels = super().pixels(processor, image, alone=alone)
        return {key: value.transpose(0, 1) for key, value in pixels.items()}  # a crop a prompt

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        height, width = (max(pixels["pixel_values"].shape[axis] for pixels in images) for axis in (-2, -1))
        padded = [
            {key: pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2])) for key, x in pixels.items()}
            for pixels in images
        ]
        return super().collate(padded)

    def real_patches(self, pixels: Pixels) -> Bool[Tensor, " patch"]:
        patch = self.hf.config.vision_config.patch_size
        windows = pixels["pixel_attention_mask"].bool().unfold(2, patch, patch).unfold(3, patch, patch)
        return windows.all(-1).all(-1).flatten()

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return nowhere(len(pixels["pixel_values"]) * self.hf.config.perceiver_config.resampler_n_latents)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        (width, height), masks = size, pixels["pixel_attention_mask"][:, 0]
        x, y = width // 2, height // 2
        quarters: list[Frame] = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        frames = [*quarters, whole(size)][-len(masks) :]
        patch = self.hf.config.vision_config.patch_size
        crops = [
            patch_grid(frame, (int(mask[0].sum()), int(mask[:, 0].sum())), patch).flatten(0, 1)
            for frame, mask in zip(frames, masks, strict=True)
        ]
        return torch.cat(crops)
