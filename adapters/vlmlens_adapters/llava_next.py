"""LLaVA-NeXT: a thumbnail, then padded tiles stitched into one grid with a newline token after each row."""

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension
from transformers.models.llava_next.modeling_llava_next import unpad_image

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.geometry import Boxes, Frame, Size, nowhere, tiles, whole, zoomed
from vlmlens_adapters.llava import Llava


class LlavaNext(Llava):
    pixel_keys = ("pixel_values", "image_sizes")

    def pixels(self, processor: ProcessorMixin, image: Image, *, alone: bool) -> Pixels:
        pixels = super().pixels(processor, image, alone=alone)
        return pixels | {"pixel_values": pixels["pixel_values"][0]}  # bare tiles, so that images concatenate

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        frames, _ = self._tiles(size)
        return torch.cat([self._tower_sequence(frame) for frame in [whole(size), *frames]])

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        frames, rows = self._tiles(size)
        thumbnail, *cells = (self._projected(self._tower_sequence(frame)) for frame in [whole(size), *frames])
        side = round(len(thumbnail) ** 0.5)
        stitched = rearrange(cells, "(r c) (y x) box -> box (r y) (c x)", r=rows, y=side)
        kept = self._shrunk(unpad_image(stitched, size[::-1]).permute(1, 2, 0), side)
        return torch.cat([thumbnail, torch.cat([kept, nowhere(len(kept), 1)], dim=1).flatten(0, 1)])

    def _shrunk(self, cells: Float[Tensor, "row column 4"], side: int) -> Float[Tensor, "row column 4"]:
        return cells

    def _tiles(self, size: Size) -> tuple[list[Frame], int]:
        """Each tile's frame, padding included, and the number of rows of tiles."""
        height, width = select_best_resolution(size[::-1], self.hf.config.image_grid_pinpoints)
        shape_only = np.empty((0, *size[::-1]))
        fitted = get_patch_output_size(shape_only, (height, width), ChannelDimension.FIRST)[::-1]
        left, top = (width - fitted[0]) // 2, (height - fitted[1]) // 2
        canvas = zoomed(whole(size), fitted, (-left, -top, width - left, height - top))
        side = self.hf.config.vision_config.image_size
        return tiles(canvas, height // side, width // side), height // side
