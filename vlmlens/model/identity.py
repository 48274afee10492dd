"""Telling whether stored vectors or results belong to a model."""

import hashlib
from dataclasses import dataclass
from typing import Self

import torch
from accelerate.utils import align_module_device

from vlmlens.model.decoder import Decoder


@dataclass(frozen=True)
class ModelIdentity:
    """A model's sizes and a sample of its weights. It survives a change of folder, device or dtype."""

    name: str
    family: str
    sizes: list[int]  # layers, heads, key-value heads, d_head, d_model
    sample: list[float]

    @classmethod
    def of(cls, model: Decoder) -> Self:
        cfg = model.cfg
        with torch.no_grad():  # `forward`, so that no user's hook sees this
            rows = model.embed.forward(torch.arange(100, 104, device=cfg.device) % cfg.d_vocab)[:, :8]
            sample = [*rows.flatten().tolist(), *model.ln_final.w[:8].tolist()]
        sizes = [cfg.n_layers, cfg.n_heads, cfg.n_key_value_heads, cfg.d_head, cfg.d_model]
        return cls(cfg.model_name, cfg.family, sizes, sample)

    def matches(self, other: "ModelIdentity") -> bool:
        return (self.family, self.sizes) == (other.family, other.sizes) and torch.allclose(
            torch.tensor(self.sample), torch.tensor(other.sample), rtol=2**-7, atol=1e-7
        )

    def check(self, model: Decoder, what: str) -> None:
        if not self.matches(other := self.of(model)):
            raise ValueError(f"{what} came from {self}, which is not this model, {other}.")

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed model'} ({self.family}, {self.sizes[0]} × {self.sizes[1]} heads)"


@torch.no_grad()
def digests(model: Decoder) -> dict[str, str]:
    """Stricter than an identity: these tell a fine-tune, a LoRA or other processor settings from the original."""
    weights = hashlib.sha256()
    for module in model.original_model.modules():
        if hasattr(module, "base_layer"):  # a PEFT layer
            weights.update(
                repr([module.active_adapters, module.disable_adapters, vars(module).get("scaling")]).encode()
            )
        if hasattr(module, "quant_state"):  # on some CPUs bitsandbytes repacks the weight at its first call
            module.forward(model.ln_final.w.new_zeros(1, module.in_features, device=module.weight.device))
        if next(module.parameters(recurse=False), None) is not None:
            with align_module_device(module):
                for values in module.parameters(recurse=False):
                    sample = values.data.flatten()[:: values.numel() // 4096 | 1]
                    weights.update(sample.bfloat16().float().numpy(force=True).tobytes())
    processor = model.adapter.processor
    settings = hashlib.sha256(f"{processor.image_processor.to_json_string()} {processor.chat_template}".encode())
    return {"weights": weights.hexdigest()[:12], "processor": settings.hexdigest()[:12]}
