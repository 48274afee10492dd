"""LLaVA-1.5: resize the short side, crop the centre, one token a patch."""

from typing import Any

import torch
from torch import nn

from vlmlens_adapters.base import BaseAdapter, Pixels, encoder_blocks, read_layers
from vlmlens_adapters.geometry import Boxes, Frame, Size, nowhere, padded_to_square, patch_grid, whole, zoomed
from vlmlens_adapters.pixtral import Pixtral


class Llava(BaseAdapter):
    tower_types = ("clip_vision_model", "siglip_vision_model")

    @classmethod
    def for_config(cls, config: Any) -> type[BaseAdapter]:
        is_pixtral = config.model_type == "llava" and config.vision_config.model_type in Pixtral.tower_types
        return Pixtral if is_pixtral else cls

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        tower = self.hf.model.vision_tower
        return encoder_blocks(read_layers(getattr(tower, "vision_model", tower).encoder.layers, self.hf.config))

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self._projected(self.patch_boxes(pixels, size))

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        settings = self.processor.image_processor
        frame = padded_to_square(size) if getattr(settings, "do_pad", False) else whole(size)
        width, height = frame[2] - frame[0], frame[3] - frame[1]
        if not settings.do_resize:
            resized = int(width), int(height)
        elif short := settings.size.get("shortest_edge"):
            resized = int(short * width / min(width, height)), int(short * height / min(width, height))
        else:
            resized = settings.size["width"], settings.size["height"]
        side = pixels["pixel_values"].shape[-1]
        left, top = (resized[0] - side) // 2, (resized[1] - side) // 2
        return self._tower_sequence(zoomed(frame, resized, (left, top, left + side, top + side)))

    def _tower_sequence(self, frame: Frame) -> Boxes:
        """One crop as the tower holds it: CLIP's class token, then the patches."""
        vision = self.hf.config.vision_config
        cells = patch_grid(frame, (vision.image_size, vision.image_size), vision.patch_size).flatten(0, 1)
        return torch.cat([nowhere(int(vision.model_type == "clip_vision_model")), cells])

    def _projected(self, sequence: Boxes) -> Boxes:
        return sequence[1:] if self.hf.config.vision_feature_select_strategy == "default" else sequence
