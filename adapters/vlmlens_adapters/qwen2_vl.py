"""Qwen2-VL and Qwen3.5: the image is stretched to whole tokens, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor, nn

from vlmlens_adapters.base import BaseAdapter, Pixels
from vlmlens_adapters.geometry import Boxes, ClipStep, Size, grid, whole


class Qwen2VL(BaseAdapter):
    decoder_types: tuple[str, ...] = ("qwen2_vl_text", "qwen3_5_text", "qwen3_5_moe_text")
    pixel_keys = ("pixel_values", "image_grid_thw")
    takes_video = True
    stacks_clips = False

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(block, block.attn.proj) for block in self.hf.model.visual.blocks]

    def tower_shape(self) -> tuple[int, int]:
        attention = self.hf.model.visual.blocks[0].attn
        return attention.num_heads, attention.dim

    def clip_pixels(self, output: Pixels) -> Pixels:
        return {
            "pixel_values": output["pixel_values_videos"],
            "image_grid_thw": output["video_grid_thw"],
            "seconds_a_step": torch.as_tensor(output.get("second_per_grid_ts", [1.0])),
        }

    def clip_step(self, pixels: Pixels, size: Size) -> ClipStep:
        return super().clip_step(pixels, size)._replace(n_frames=self.hf.config.vision_config.temporal_patch_size)

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        return {key: torch.cat([pixels[key] for pixels in images]) for key in self.pixel_keys}

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        config = self.hf.config
        stills = [pixels for pixels in images if "seconds_a_step" not in pixels]
        clips = [pixels for pixels in images if "seconds_a_step" in pixels]
        positions, _ = self.hf.model.get_rope_index(
            input_ids=ids[None],
            mm_token_type_ids=((ids == config.image_token_id) + 2 * (ids == config.video_token_id))[None],
            image_grid_thw=_joined(stills, "image_grid_thw"),
            video_grid_thw=_joined(clips, "image_grid_thw"),
            second_per_grid_ts=_joined(clips, "seconds_a_step"),
        )
        return positions[:, 0]

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return grid(whole(size), *self._token_grid(pixels)).flatten(0, 1)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        rows, columns = self._token_grid(pixels)
        merge = self.hf.config.vision_config.spatial_merge_size
        patches = grid(whole(size), rows * merge, columns * merge)
        return rearrange(patches, "(r y) (c x) box -> (r c y x) box", y=merge, x=merge)

    def _token_grid(self, pixels: Pixels) -> tuple[int, int]:
        rows, columns = pixels["image_grid_thw"][0, 1:] // self.hf.config.vision_config.spatial_merge_size
        return int(rows), int(columns)


def _joined(images: Sequence[Pixels], key: str) -> Tensor | None:
    return torch.cat([pixels[key] for pixels in images]) if images else None
