"""Gemma 4: a picture keeps roughly its shape, and its tokens see one another in the sliding layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate.utils import align_module_device
from jaxtyping import Bool, Float, Int
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlmlens_adapters.base import BaseAdapter, Pixels, runs_of
from vlmlens_adapters.decoders import activation_of
from vlmlens_adapters.geometry import Boxes, Size, grid, whole
from vlmlens_adapters.parts import AttentionPart, Ends, ExpertsPart, Layer, PerLayerInputPart, Sight, with_attention

_PADDING = {"pixel_values": 0, "image_position_ids": -1}


class Gemma4(BaseAdapter):
    decoder_types: tuple[str, ...] = ("gemma4_text",)
    tower_types: tuple[str, ...] = ("gemma4_vision",)
    pixel_keys = ("pixel_values", "image_position_ids")
    takes_video = True
    stacks_clips = False

    def decoder_ends(self) -> Ends:
        config = self.hf.config
        placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
        return Ends(
            logit_cap=config.text_config.final_logit_softcapping,
            read_as_padding=tuple(token for token in placeholders if token is not None),
            per_layer_inputs=_per_layer_inputs if hasattr(self.hf.get_decoder(), "embed_tokens_per_layer") else None,
        )

    def decoder_layer(self, index: int) -> Layer:
        text = self.hf.config.text_config
        kind = text.layer_types[index]
        module = self.hf.get_decoder().layers[index]
        layer = Layer(
            module,
            ln1=module.input_layernorm,
            mixer=AttentionPart(module.self_attn, sight=Sight(window=module.self_attn.sliding_window)),
            ln1_post=module.post_attention_layernorm,
            ln2=module.pre_feedforward_layernorm,
            mlp=module.mlp,
            activation=activation_of(text),
            ln2_post=module.post_feedforward_layernorm,
            stream_scale="layer_scalar",
        )
        if hasattr(module, "per_layer_input_gate"):
            parts = module.per_layer_input_gate, module.per_layer_projection, module.post_per_layer_input_norm
            layer = replace(layer, per_layer_input=PerLayerInputPart(*parts))
        if hasattr(module, "experts"):
            layer = replace(layer, experts=_experts(module, text.top_k_experts))
        keys_from = None
        if module.self_attn.is_kv_shared_layer:
            unshared = text.layer_types[: -text.num_kv_shared_layers]
            keys_from = max(earlier for earlier, other in enumerate(unshared) if other == kind)
        return with_attention(layer, rotary_kind=kind, keys_from=keys_from, sees_ahead=kind == "sliding_attention")

    def attention_groups(self, ids: Int[Tensor, " pos"]) -> Int[Tensor, " pos"] | None:
        config = self.hf.config
        if config.text_config.use_bidirectional_attention != "vision":
            return None
        return runs_of((ids == config.image_token_id) | (ids == config.video_token_id))

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(layer, layer.self_attn.o_proj) for layer in self.hf.model.vision_tower.encoder.layers]

    def pixels(self, processor: Any, image: Image, *, alone: bool) -> Pixels:
        return _without_padding(super().pixels(processor, image, alone=alone))

    def clip_pixels(self, output: Pixels) -> Pixels:
        values, places = output["pixel_values_videos"], output["video_position_ids"]
        return _without_padding({"pixel_values": values.flatten(0, -3), "image_position_ids": places.flatten(0, -3)})

    def collate(self, images: Sequence[Pixels]) -> Pixels:
        return {
            key: pad_sequence([frame for pixels in images for frame in pixels[key]], True, padding)
            for key, padding in _PADDING.items()
        }

    def real_patches(self, pixels: Pixels) -> Bool[Tensor, " patch"]:
        return (pixels["image_position_ids"][..., 0] >= 0).flatten()

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        columns, rows = (
            pixels["image_position_ids"][0].amax(0) + 1
        ) // self.hf.config.vision_config.pooling_kernel_size
        return grid(whole(size), int(rows), int(columns)).flatten(0, 1)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        x, y = pixels["image_position_ids"][0].long().T
        return grid(whole(size), int(y.max()) + 1, int(x.max()) + 1)[y, x]


def _without_padding(pixels: Pixels) -> Pixels:
    is_real = pixels["image_position_ids"][0, :, 0] >= 0
    return {key: values[:, is_real] for key, values in pixels.items()}


def _experts(module: Any, n_chosen: int) -> ExpertsPart:
    return ExpertsPart(
        module.experts,
        router=module.router,
        router_logits=_router_logits,
        n_chosen=n_chosen,
        weight_scales="per_expert_scale",
        input_norm=module.pre_feedforward_layernorm_2,
        output_norm=module.post_feedforward_layernorm_2,
        shared_norm=module.post_feedforward_layernorm_1,
    )


def _router_logits(router: Any, stream: Float[Tensor, "... d_model"]) -> Float[Tensor, "... expert"]:
    with align_module_device(router):  # the router itself gives only probabilities
        return router.proj(router.norm(stream) * router.scale * router.scalar_root_size)


def _per_layer_inputs(language: Any, tokens: Tensor, embeddings: Tensor) -> Float[Tensor, "batch pos layer d"]:
    return language.project_per_layer_inputs(embeddings, language.get_per_layer_inputs(tokens, None))
