"""Telling whether stored vectors or results belong to a model."""

import hashlib
import math
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch
from accelerate.utils import align_module_device

from vlmlens._model.checksums import adapter_states, config_settings, digest, settle_packing, weights_digest
from vlmlens._model.decoder.weights import device_of
from vlmlens._model.hooked import HookedVLM
from vlmlens._storage.values import storable

_VERSION = version("vlmlens")
_DRIFT = 0.3  # of a layer's answer to a probe. Quantising or fine-tuning moves it less, and redrawing it more


@storable
@dataclass(frozen=True)
class ModelIdentity:
    """Which model made a result. Its sizes and samples of its weights survive a change of folder, device or dtype."""

    name: str
    """Its name on the Hub, or that of its folder."""
    family: str
    sizes: list[int]  # layers, heads, key-value heads, d_head, d_model
    sample: list[float]
    dtype: str | None = None
    version: str | None = None
    """That of vlmlens."""
    probes: list[list[float]] | None = None  # of the decoder's layers, for what was fitted to them

    @classmethod
    @torch.no_grad()
    def of(cls, model: HookedVLM, *, with_layers: bool = False) -> Self:
        cfg = model.cfg
        sizes = [cfg.n_layers, cfg.n_heads, cfg.n_key_value_heads, cfg.d_head, cfg.d_model]
        tokens = torch.arange(100, 104, device=cfg.device) % cfg.d_vocab
        embeddings = model.embed.forward(tokens)[:, :8]  # `forward`, so that no raw hook sees this
        sample = [] if embeddings.is_meta else [*embeddings.flatten().tolist(), *model.ln_final.w[:8].tolist()]
        dtype = str(cfg.dtype).removeprefix("torch.")
        return cls(model._name, cfg.family, sizes, sample, dtype, _VERSION, _probes(model) if with_layers else None)

    def matches(self, other: "ModelIdentity") -> bool:
        if (self.family, self.sizes) != (other.family, other.sizes):
            return False
        pairs = zip(self.sample, other.sample, strict=True)
        return all(abs(ours - theirs) <= 1e-7 + 2**-7 * abs(theirs) for ours, theirs in pairs)  # bfloat16's rounding

    def check(
        self, model: HookedVLM, what: str, *, remedy: str = " To use it all the same, call its `carried_to(model)`."
    ) -> None:
        present = self.of(model, with_layers=self.probes is not None)
        if not self.matches(present):
            raise ValueError(f"{what} came from {self}, which is not this model, {present}.{remedy}")
        for layer, (ours, theirs) in enumerate(zip(self.probes or (), present.probes or (), strict=True)):
            if math.dist(ours, theirs) > _DRIFT * math.hypot(*ours):
                raise ValueError(f"{what} came from {self}, whose layer {layer} is not this model's.{remedy}")

    def __str__(self) -> str:
        heads = f", {self.sizes[0]} × {self.sizes[1]} heads" if self.sizes else ""
        return f"{self.name or 'an unnamed model'} ({self.family}{heads})"


def digests(model: HookedVLM) -> dict[str, str]:
    """Stricter than an identity: these tell a fine-tune, a LoRA or other settings from the original.

    `weights` is the same in every dtype, and `weights_checksum` covers every bit.
    """
    processor = model.processor
    settings = f"{processor.image_processor.to_json_string()} {processor.chat_template}{model._template_options or ''}"
    return {
        "weights": _sampled_weights(model),
        "processor": hashlib.sha256(settings.encode()).hexdigest()[:12],
        "config": config_digest(model),
        "weights_checksum": weights_checksum(model),
    }


def config_digest(model: HookedVLM) -> str:
    """Everything outside the weights and the image processor that decides what the model reads and writes."""
    hf = model.original_model
    stop_tokens = hf.generation_config.eos_token_id
    return digest(config_settings(hf.config, with_text=True), stop_tokens, model._prompter.vocabulary.digest)


def weights_checksum(model: HookedVLM) -> str:
    modules = list(model.original_model.modules())
    return digest(weights_digest(modules), adapter_states(modules))


@torch.no_grad()
def _sampled_weights(model: HookedVLM) -> str:
    sampled = hashlib.sha256()
    for module in model.original_model.modules():
        if hasattr(module, "base_layer"):  # a PEFT layer
            sampled.update(repr(adapter_states([module])[0]).encode())
        settle_packing(module)
        if next(module.parameters(recurse=False), None) is None:
            continue
        with align_module_device(module):
            for weights in module.parameters(recurse=False):
                sample = weights.data.flatten()[:: weights.numel() // 4096 | 1]
                sampled.update(sample.bfloat16().float().numpy(force=True).tobytes())
    return sampled.hexdigest()[:12]


def _probes(model: HookedVLM) -> list[list[float]]:
    """What each layer's output projections make of a fixed vector. That can be asked of a quantised layer too."""

    def answer(projection: Any) -> list[float]:
        probe = torch.arange(projection.in_features).sin()[None].to(device_of(projection), model.dtype)
        return projection.forward(probe)[0, :32].tolist()

    outputs = ([block.attn.o_proj, getattr(block.mlp, "down_proj", None)] for block in model.blocks)
    return [
        [value for projection in layer if projection is not None for value in answer(projection)] for layer in outputs
    ]
