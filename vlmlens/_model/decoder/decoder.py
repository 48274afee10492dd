"""The decoder's two ends, and its blocks between them, over modules adopted from transformers."""

import warnings
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from vlmlens_adapters.parts import Rotation
from vlmlens_adapters.views import Multiplied

from vlmlens._inputs.batch import Inputs
from vlmlens._model.adapter import Adapter
from vlmlens._model.checksums import users_hooks
from vlmlens._model.config import Sizes
from vlmlens._model.decoder.block import Block
from vlmlens._model.decoder.contrast import contrasted_logits
from vlmlens._model.decoder.norm import Norm
from vlmlens._model.decoder.rotary import Frequencies
from vlmlens._model.decoder.span import Angles, Embedded, Outlook
from vlmlens._model.decoder.visibility import Visibility
from vlmlens._model.decoder.weights import device_of, embedding_count, is_plain
from vlmlens._model.hooks.points import HookPoint
from vlmlens._model.kernels import projected

_WEIGHTS_AT_ONCE = 2**24  # of the unembedding, when they are cast to float32


class Decoder:
    """The language model's arithmetic. It copies no weight: each part calls the module that transformers loaded."""

    def __init__(self, adapter: Adapter) -> None:
        _settle_cpu_kernels()
        hf = adapter.hf
        self.language = language = hf.get_decoder()
        self.ends = ends = adapter.decoder_ends()
        self.n_deepstack = adapter.n_deepstack
        self.embed = language.embed_tokens
        if ends.embedding_multiplier != 1:
            self.embed = Multiplied(self.embed, ends.embedding_multiplier)
        self.hook_embed = HookPoint()
        self.rotary = language.rotary_emb
        blocks = [
            Block(adapter.decoder_layer(index), index, ends, has_deepstack=index < self.n_deepstack)
            for index in range(len(language.layers))
        ]
        self.blocks: Any = nn.ModuleList(blocks)
        self.ln_final = Norm(language.norm, ends, ends.logit_multiplier, is_final=True)
        self.unembed = hf.get_output_embeddings()
        self.frequencies = Frequencies(hf)
        self.sizes = tuple(block.sizes for block in blocks)
        self.largest_sizes = Sizes.largest_of(self.sizes)
        self.outlooks: set[Outlook] = {block.attn.outlook for block in blocks}
        self.has_linear_attention = any(block.is_linear for block in blocks)
        self.lending_layers = {block.keys_from for block in blocks if block.keys_from is not None}
        self._adopted = [(parent, *named) for parent in (hf, *language.modules()) for named in parent.named_children()]
        # torch's own lookup of a child takes as long as a small kernel. A child that may be replaced still needs it.
        for module in self.blocks.modules():
            vars(module).update({name: point for name, point in module.named_children() if type(point) is HookPoint})
        self._bypassed = [module for block in blocks for module in block.bypassed]

    @property
    def device(self) -> torch.device:
        return device_of(self.embed)

    @property
    def dtype(self) -> torch.dtype:
        return self.ln_final.hf.weight.dtype

    def check_ready(self) -> None:
        """Catch changes to the transformers model that the blocks would pass over."""
        self.frequencies.restore()
        for parent, name, child in self._adopted:
            if parent._modules.get(name) is not child:
                raise ValueError(
                    f"The transformers model's {name} was replaced after it was adopted, as when an adapter is "
                    "added or merged. Call HookedVLM.from_hf on it again."
                )
        for module in self._bypassed:
            if users_hooks(module):
                warnings.warn(
                    f"A torch hook on transformers' {type(module).__name__} has no effect on vlmlens's runs, which "
                    "use their own blocks. Attach it to a hook point from `model.hook_dict`.",
                    stacklevel=2,
                )

    def embedded(self, inputs: Inputs, features: Float[Tensor, "stream token d_model"] | None) -> Embedded:
        """The tokens' embeddings, with the image features in place of their placeholders."""
        device = self.device
        tokens = self.text_ids(inputs.tokens)
        if (largest := int(tokens.max())) >= embedding_count(self.embed):
            raise ValueError(f"Token id {largest} is outside the vocabulary of {embedding_count(self.embed)}.")
        tokens = tokens.to(device, copy=True)  # a copy, in case it was made in inference mode
        text = self.embed(tokens)
        streams = torch.cat([text[None], text.new_zeros(self.n_deepstack, *text.shape)])
        if features is not None:
            if self.ends.embedding_multiplier != 1:
                features = torch.cat([features[:1] * self.ends.embedding_multiplier, features[1:]])
            image_columns = (inputs.image_index >= 0).flatten().nonzero()[:, 0].to(device)
            streams = streams.flatten(1, 2).index_copy_(1, image_columns, features.to(streams)).view_as(streams)
        positions = inputs.positions.squeeze(0).to(device)
        query_scales = self.ends.query_scales
        return Embedded(
            tokens=tokens,
            embeddings=streams[0],
            deepstack=streams[1:],
            rotations={outlook: self._angles(text, positions, outlook) for outlook in self.outlooks},
            query_scales=query_scales(positions).to(text.dtype)[..., None, None] if query_scales else None,
            visibilities={sight: Visibility.of(inputs, sight).to(device, copy=True) for sight, *_ in self.outlooks},
        )

    def text_ids(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The ids that are looked up in the embedding table."""
        for token in self.ends.read_as_padding:
            tokens = tokens.masked_fill(tokens == token, self.embed.padding_idx or 0)
        return tokens

    def resumable_layer(self, layer: int) -> int:
        """The latest layer up to this one at which a run can begin, given only the stream and the earlier columns."""
        return min([layer, *self.lending_layers])

    def logits(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Every logit, in the model's own dtype, as transformers computes them."""
        if self._is_contrasted(normed):
            return self.precise_logits(normed)
        return self.capped(projected(self.unembed, normed.to(device_of(self.unembed))))

    def capped(self, logits: Tensor) -> Tensor:
        cap = self.ends.logit_cap
        return logits if cap is None else (logits / cap).tanh() * cap

    def precise_logits(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Every logit, in float32. In bfloat16 a logit near 20 can only be a multiple of 0.125."""
        if self._is_contrasted(normed):
            return contrasted_logits(normed, lambda states: self.precise_logits(states.to(self.dtype)))
        if normed.dtype.itemsize >= 4 or not self._has_readable_weights():
            return self.logits(normed).float()
        normed = normed.to(device_of(self.unembed), torch.float32)
        parts = self.unembed.weight.split(max(1, _WEIGHTS_AT_ONCE // normed.shape[-1]))
        logits = torch.cat([normed @ part.float().T for part in parts], dim=-1)
        return self.capped(logits if self.unembed.bias is None else logits + self.unembed.bias)

    def logits_of(
        self, normed: Float[Tensor, "*variant batch d_model"], tokens: Int[Tensor, "batch token"]
    ) -> Float[Tensor, "*variant batch token"]:
        """Only the logits of each row's `tokens`, in float32."""
        if self._is_contrasted(normed) or not self._has_readable_weights():
            logits = self.precise_logits(normed)
            return logits.gather(-1, tokens.to(logits.device).expand(*normed.shape[:-1], -1))
        normed = normed.to(device_of(self.unembed), torch.float32)
        tokens = tokens.to(normed.device)
        # Not a matrix product, which can round equal variants differently by their place in the batch.
        logits = (normed[..., None, :] * self.unembed.weight[tokens].float()).sum(-1)
        return self.capped(logits if self.unembed.bias is None else logits + self.unembed.bias[tokens])

    def _angles(self, text: Tensor, positions: Tensor, outlook: Outlook) -> Angles:
        kind = outlook.rotary_kind
        parts = self.rotary(text, positions) if kind is None else self.rotary(text, positions, kind)
        if outlook.rotation is Rotation.NEIGHBORS_BY_HALF:
            parts = [part.chunk(2, dim=-1)[0].repeat_interleave(2, dim=-1) for part in parts]
        width = 0 if outlook.rotation is Rotation.NONE else None
        return Angles(*(part.to(text)[:, :, None, :width] for part in parts))

    def _is_contrasted(self, normed: Tensor) -> bool:
        return normed.shape[-1] == 2 * self.unembed.in_features + 2

    def _has_readable_weights(self) -> bool:
        return is_plain(self.unembed) and not users_hooks(self.unembed)


def _settle_cpu_kernels() -> None:
    """Intel's MKL picks a function's kernel at its first call. If threads race there, one may get only four digits."""
    for function in (torch.cos, torch.sin, torch.sqrt, torch.exp, torch.log, torch.tanh, torch.erf):
        function(torch.ones(1, dtype=torch.float32, device="cpu"))
