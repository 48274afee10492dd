"""Embeddings, blocks and unembedding: the arithmetic of a run, over modules adopted from transformers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule

from vlmlens.inputs.batch import Inputs
from vlmlens.model.adapter import adapter_for
from vlmlens.model.block import Block, Norm, Residual
from vlmlens.model.config import Config, check_supported
from vlmlens.model.hook_points import Cursor, HookPoint
from vlmlens.model.kernels import projected
from vlmlens.model.span import Embedded, Past, Span
from vlmlens.model.vision import Vision
from vlmlens.model.weights import bias, device_of, is_plain, matrix


class Decoder(HookedRootModule):
    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__()
        check_supported(hf.config)
        self.adapter = adapter_for(hf.config.model_type)(hf, processor)
        language = hf.get_decoder()
        self.vision = Vision(self.adapter)
        self.embed, self.hook_embed, self.rotary = language.embed_tokens, HookPoint(), language.rotary_emb
        self.blocks: Any = nn.ModuleList(
            Block(layer, index if index < self.adapter.n_deepstack else None)
            for index, layer in enumerate(language.layers)
        )
        self.ln_final, self.unembed = Norm(language.norm), hf.get_output_embeddings()
        self.original_model = hf
        self._adopted = [(parent, *named) for parent in (hf, *language.modules()) for named in parent.named_children()]
        self.cursor = Cursor()
        self.setup()
        self.eval()

        first: Any = self.blocks[0]
        attention, (vision_heads, d_vision) = first.attn, self.adapter.tower_shape()
        self._cfg = Config(
            model_name=hf.config.name_or_path,
            family=hf.config.model_type,
            n_layers=len(self.blocks),
            n_heads=attention.n_heads,
            n_key_value_heads=attention.n_kv_heads,
            d_head=attention.d_head,
            d_model=attention.q_proj.in_features,
            d_mlp=first.mlp.down_proj.in_features,
            d_vocab=self.unembed.out_features,
            n_vision_layers=len(self.vision.blocks),
            n_vision_heads=vision_heads,
            d_vision=d_vision,
            device=device_of(self.embed),
            dtype=language.norm.weight.dtype,
        )

    def setup(self) -> None:
        """Name the hook points. TransformerLens's version would also write on the adopted modules."""
        self.mod_dict = dict(self.named_modules())
        self.hook_dict = {name: point for name, point in self.mod_dict.items() if isinstance(point, HookPoint)}
        for name, point in self.hook_dict.items():
            point.name, point.cursor = name, self.cursor

    def check_adopted(self) -> None:
        """PEFT swaps modules in the transformers model, while the blocks would go on calling the old ones."""
        for parent, name, child in self._adopted:
            if parent._modules.get(name) is not child:
                raise ValueError(
                    f"The transformers model's {name} was replaced after it was adopted, as when an adapter is "
                    "added or merged. Call HookedVLM.from_hf on it again."
                )

    @property
    def cfg(self) -> Config:
        """The model's sizes, and its present device and dtype."""
        return replace(self._cfg, device=device_of(self.embed), dtype=self.ln_final.hf.weight.dtype)

    def embed_inputs(self, inputs: Inputs) -> Embedded:
        device = device_of(self.embed)
        text = self.embed(inputs.tokens.to(device))
        streams = torch.cat([text[None], text.new_zeros(self.adapter.n_deepstack, *text.shape)])
        if (features := self.vision(inputs, device)) is not None:
            streams[:, inputs.image_index >= 0] = features.to(streams)
        cos, sin = (x.to(device) for x in self.rotary(text, inputs.positions.squeeze(0).to(device)))
        mask = None if inputs.mask.all() else inputs.mask.to(device)
        return Embedded(streams[0], streams[1:], cos[:, :, None], sin[:, :, None], mask)

    def run_blocks(
        self,
        embeddings: Residual,
        span: Span,
        pasts: Sequence[Past] | None = None,
        *,
        stop: int | None = None,
    ) -> Residual:
        if torch.is_grad_enabled() and not embeddings.requires_grad:  # frozen weights would leave no graph
            embeddings = embeddings.detach().requires_grad_().clone()
        x = self.hook_embed(embeddings)
        for layer, block in enumerate(self.blocks[:stop]):
            x = block(x, span, pasts[layer] if pasts else Past())
        return x

    def all_logits(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        return projected(self.unembed, normed)

    def logits_of(
        self, normed: Float[Tensor, "*variant batch d_model"], tokens: Int[Tensor, "batch token"]
    ) -> Float[Tensor, "*variant batch token"]:
        """Only the logits of each row's `tokens`, in float32."""
        normed = normed.to(device_of(self.unembed))
        tokens = tokens.to(normed.device)
        if not is_plain(self.unembed):
            return self.all_logits(normed).gather(-1, tokens.expand(*normed.shape[:-1], -1)).float()
        logits = torch.einsum("...bd,btd->...bt", normed.float(), self.unembed.weight[tokens].float())
        return logits if self.unembed.bias is None else logits + self.unembed.bias[tokens]

    @property
    def tokenizer(self) -> Any:
        return self.adapter.processor.tokenizer

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        return self.embed.weight

    @property
    def W_U(self) -> Float[Tensor, "d_model vocab"]:
        return matrix(self.unembed, self.cfg.dtype)

    @property
    def b_U(self) -> Float[Tensor, " vocab"]:
        return bias(self.unembed, self.cfg.dtype)

    def to_single_token(self, text: str) -> int:
        """The id of exactly this text, leading space included. Metrics tokenise in context instead."""
        # After a line break, since some tokenizers open every text with a space.
        for context in ("\n", "a"):
            before, after = self.tokenizer([context, context + text], add_special_tokens=False)["input_ids"]
            if after[:-1] == before:
                return after[-1]
        raise ValueError(f"{text!r} is not a single token.")

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Float[Tensor, "... d_model"]:
        """Unembedding directions with the final norm's gain folded in, so that attributions sum."""
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        directions = self.W_U.T[ids.cpu().squeeze() if ids.numel() == 1 else ids.cpu()]
        return directions * self.ln_final.w.to(directions.device)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before `layer`, as TransformerLens's decompositions need it."""
        biases = [block.attn.b_O for block in self.blocks[: layer + mlp_input]]
        biases += [block.mlp.b_out for block in self.blocks[:layer] if include_mlp_biases]
        zero = torch.zeros_like(self.ln_final.w)
        return sum((term.to(zero.device) for term in biases), zero)
