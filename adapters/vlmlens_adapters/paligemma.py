"""PaliGemma 1 and 2: there are no chat turns. The pictures and the question form a prefix that sees all of itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from PIL.Image import Image
from torch import Tensor, nn
from transformers import BatchFeature

from vlmlens_adapters.base import BaseAdapter, Pixels, encoder_blocks
from vlmlens_adapters.geometry import Boxes, Size, patch_grid, whole
from vlmlens_adapters.parts import Ends, Layer, with_attention


class PaliGemma(BaseAdapter):
    decoder_types = ("gemma", "gemma2")
    config_features = ("use_bidirectional_attention",)
    has_chat_turns = False

    def decoder_ends(self) -> Ends:
        return replace(
            super().decoder_ends(), logit_cap=getattr(self.hf.config.text_config, "final_logit_softcapping", None)
        )

    def decoder_layer(self, index: int) -> Layer:
        return with_attention(super().decoder_layer(index), sees_ahead=True, whole_group=True)

    def prefix(self, processor: Any, question: str, images: Sequence[Image]) -> BatchFeature:
        if images:
            text = processor.image_token * len(images) + question
            prefix = processor(text=[text], images=[list(images)], return_tensors="pt")
            prefix.pop("labels", None)
            return prefix
        tokenizer = processor.tokenizer  # the processor insists on a picture
        ids = tokenizer(f"{tokenizer.bos_token}{question}\n", add_special_tokens=False, return_tensors="pt").input_ids
        return BatchFeature({"input_ids": ids, "token_type_ids": torch.zeros_like(ids)})

    def positions(self, ids: Int[Tensor, " pos"], images: Sequence[Pixels]) -> Int[Tensor, "axis pos"]:
        return super().positions(ids, images) + 1

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        tower = self.hf.model.vision_tower
        return encoder_blocks(getattr(tower, "vision_model", tower).encoder.layers)

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return self.patch_boxes(pixels, size)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        tower = self.hf.config.vision_config
        return patch_grid(whole(size), (tower.image_size, tower.image_size), tower.patch_size).flatten(0, 1)
