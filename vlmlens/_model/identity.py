"""Telling whether stored vectors or results belong to a model."""

import hashlib
from dataclasses import dataclass
from typing import Self

import torch
from accelerate.utils import align_module_device

from vlmlens._model.checksums import adapter_states, config_settings, digest, settle_packing, weights_digest
from vlmlens._model.hooked import HookedVLM


@dataclass(frozen=True)
class ModelIdentity:
    """A model's sizes and a sample of its weights. It survives a change of folder, device or dtype."""

    name: str
    family: str
    sizes: list[int]  # layers, heads, key-value heads, d_head, d_model
    sample: list[float]

    @classmethod
    @torch.no_grad()
    def of(cls, model: HookedVLM) -> Self:
        cfg = model.cfg
        sizes = [cfg.n_layers, cfg.n_heads, cfg.n_key_value_heads, cfg.d_head, cfg.d_model]
        tokens = torch.arange(100, 104, device=cfg.device) % cfg.d_vocab
        embeddings = model.embed.forward(tokens)[:, :8]  # `forward`, so that no raw hook sees this
        sample = [*embeddings.flatten().tolist(), *model.ln_final.w[:8].tolist()]
        return cls(cfg.model_name, cfg.family, sizes, sample)

    def matches(self, other: "ModelIdentity") -> bool:
        if (self.family, self.sizes) != (other.family, other.sizes):
            return False
        pairs = zip(self.sample, other.sample, strict=True)
        return all(abs(ours - theirs) <= 1e-7 + 2**-7 * abs(theirs) for ours, theirs in pairs)  # bfloat16's rounding

    def check(self, model: HookedVLM, what: str) -> None:
        present = self.of(model)
        if not self.matches(present):
            raise ValueError(f"{what} came from {self}, which is not this model, {present}.")

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed model'} ({self.family}, {self.sizes[0]} × {self.sizes[1]} heads)"


def digests(model: HookedVLM) -> dict[str, str]:
    """Stricter than an identity: these tell a fine-tune, a LoRA or other settings from the original.

    `weights` and `processor` are computed as format 1 stored them, and `weights` is the same in every dtype.
    """
    processor = model.processor
    settings = f"{processor.image_processor.to_json_string()} {processor.chat_template}"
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
    return digest(config_settings(hf.config, with_text=True), stop_tokens, model.prompter.vocabulary.digest)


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
