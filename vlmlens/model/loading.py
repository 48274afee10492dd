"""Fetching a checkpoint through transformers, refusing an unsupported one before its weights."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig

from vlmlens.extras import require
from vlmlens.model.adapter import adapter_for
from vlmlens.model.config import check_supported

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder")


def load(
    name: str | os.PathLike[str],
    dtype: torch.dtype | str | None,
    device_map: Any,
    processor_kwargs: Mapping[str, Any],
    model_kwargs: Mapping[str, Any],
) -> tuple[Any, Any]:
    name = os.path.expanduser(name)
    hub = {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}
    raw, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not raw:
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers checkpoint.")
    if extra := adapter_for(raw.get("model_type")).extra:
        require(*extra)
    check_supported(AutoConfig.from_pretrained(name, **hub))

    processor = AutoProcessor.from_pretrained(name, **hub, **processor_kwargs)
    _check_options(processor, processor_kwargs)
    if dtype is None:
        on_cpu = str(device_map) in ("None", "cpu") or not torch.accelerator.is_available()
        dtype = torch.float32 if on_cpu else "auto"
    hf = AutoModelForImageTextToText.from_pretrained(
        name, dtype=dtype, device_map=device_map, use_safetensors=True, **model_kwargs
    )
    return hf.requires_grad_(False), processor


def _check_options(processor: Any, options: Mapping[str, Any]) -> None:
    """transformers swallows a misspelt option, and the model would see other pixels than the user meant."""
    images = processor.image_processor
    known = {*images.valid_kwargs.__annotations__, "use_fast", "backend"}
    for key in options:
        if key not in known and not any(hasattr(part, key) for part in (processor, images, processor.tokenizer)):
            raise TypeError(f"{type(processor).__name__} has no option {key!r}. It has: {', '.join(sorted(known))}.")
