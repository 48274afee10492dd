"""Fetching a checkpoint through transformers, and refusing one that would not be the model that the user means."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import find_adapter_config_file
from vlmlens_adapters.derived import Derived
from vlmlens_adapters.parts import UnsupportedModelError

from vlmlens._extras import require
from vlmlens._model.adapter import adapter_for, adapter_of
from vlmlens._model.config import auto_class, check_parts, check_supported
from vlmlens._model.devices import Placement

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder")
_LARGE_MODEL = 1_500_000_000  # weights


class Checkpoint(NamedTuple):
    hf: Any
    processor: Any


def load(
    name: str | os.PathLike[str],
    placement: Placement,
    processor_kwargs: Mapping[str, Any],
    model_kwargs: Mapping[str, Any],
) -> Checkpoint:
    """Everything that can be refused from the small files is refused before the weights are fetched."""
    name = os.path.expanduser(name)
    hub = {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}
    if find_adapter_config_file(name, **hub):
        return _load_with_adapter(name, placement, processor_kwargs, model_kwargs)
    with torch.device("cpu"):
        config = _checked_config(name, hub)
        processor = _load_processor(name, config, hub, processor_kwargs)
    return Checkpoint(_load_weights(name, config, placement, model_kwargs), processor)


def unwrapped(hf_model: Any) -> Any:
    """The transformers model inside a PEFT or compiled one."""
    hf_model = getattr(hf_model, "_orig_mod", hf_model)
    if not hasattr(hf_model, "get_base_model"):
        return hf_model
    peft = hf_model.active_peft_config
    if peft.is_prompt_learning or peft.is_adaption_prompt or getattr(peft, "alora_invocation_tokens", None):
        raise UnsupportedModelError(f"{peft.peft_type} changes more than linear layers, as LoRA does.")
    return hf_model.get_base_model()


def drop_capturing_hooks(hf: Any) -> None:
    """transformers' hooks for collecting hidden states cannot be pickled. It puts them back when it needs them."""
    for module in hf.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) == "output_capturing_hook":
                del module._forward_hooks[key]


def _checked_config(name: str, hub: Mapping[str, Any]) -> Any:
    raw, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not raw:
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers checkpoint.")
    if extra := adapter_for(raw.get("model_type")).extra:
        require(*extra)
    if (quantised := raw.get("quantization_config")) and not AutoHfQuantizer.supports_quant_method(quantised):
        raise UnsupportedModelError(
            f"{name} is quantised by {quantised.get('quant_method')!r}, which transformers cannot read. It would take "
            "the stored numbers for plain weights."
        )
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    check_supported(config)
    check_parts(config)
    return config


def _load_processor(name: str, config: Any, hub: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    advice = "Save the processor beside the weights, with processor.save_pretrained(folder)."
    if os.path.isdir(name) and not _has_files(name, hub, "tokenizer.json", "tokenizer.model", "vocab.json"):
        raise FileNotFoundError(f"{name} has no tokenizer files, such as tokenizer.json. {advice}")
    if not adapter_of(config).takes_pictures:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub, **options)
    if os.path.isdir(name) and not _has_files(name, hub, "processor_config.json", "preprocessor_config.json"):
        raise FileNotFoundError(f"{name} has no processor_config.json or preprocessor_config.json. {advice}")
    processor = AutoProcessor.from_pretrained(name, **{"trust_remote_code": False, **hub, **options})
    if not hasattr(processor, "image_processor"):
        raise UnsupportedModelError(f"The processor of {name}, a {type(processor).__name__}, takes no picture.")
    _check_options(processor, options)
    if adapter_of(config) is Derived:
        return processor
    if adapter_of(config).has_chat_turns and not getattr(processor, "chat_template", None):
        raise ValueError(f"{name} has no chat template. Pass one as processor_kwargs={{'chat_template': ...}}.")
    if getattr(processor, "patch_size", 0) is None:
        raise ValueError(
            f"The processor of {name} has no patch_size, so it cannot count image tokens. Pass processor_kwargs="
            f"{{'patch_size': {config.vision_config.patch_size}, 'vision_feature_select_strategy': "
            f"{config.vision_feature_select_strategy!r}, 'num_additional_image_tokens': 1}}; the last is 0 for a "
            "tower with no class token."
        )
    return processor


def _has_files(folder: str, hub: Mapping[str, Any], *names: str) -> bool:
    return any(os.path.exists(os.path.join(folder, hub.get("subfolder", ""), name)) for name in names)


def _check_options(processor: Any, options: Mapping[str, Any]) -> None:
    """transformers swallows a misspelt option, and the model would see other pixels than the user meant."""
    images = processor.image_processor
    known = {*images.valid_kwargs.__annotations__, "use_fast", "backend", "fix_mistral_regex", "trust_remote_code"}
    for key in options:
        if key not in known and not any(hasattr(part, key) for part in (processor, images, processor.tokenizer)):
            raise TypeError(f"{type(processor).__name__} has no option {key!r}. It has: {', '.join(sorted(known))}.")


def _load_weights(name: str, config: Any, placement: Placement, model_kwargs: Mapping[str, Any]) -> Any:
    hf, report = auto_class(config).from_pretrained(
        name,
        dtype=placement.chosen_dtype,
        device_map=placement.device_map,
        use_safetensors=True,
        output_loading_info=True,
        **model_kwargs,
    )
    # A SigLIP tower's pooling head is often left out of a checkpoint, and never runs.
    missing = [key for key in report["missing_keys"] if ".head." not in key]
    missing += [key for key, *_ in report["mismatched_keys"]]
    _refuse_missing(name, missing, report["unexpected_keys"])
    if placement.is_left_to_chance and (size := hf.num_parameters()) > _LARGE_MODEL:
        warnings.warn(
            f"{name} has {size / 1e9:.1f} billion weights and is on the CPU in float32, where it takes "
            f"{4 * size / 1e9:.0f} GB and runs slowly. Pass dtype=torch.bfloat16, or use a machine with a GPU.",
            stacklevel=4,
        )
    return hf.requires_grad_(False)


def _load_with_adapter(
    name: str, placement: Placement, processor_kwargs: Mapping[str, Any], model_kwargs: Mapping[str, Any]
) -> Checkpoint:
    """A PEFT adapter on the model that it names, or on the one in its own folder."""
    require("peft", "lora")
    import peft
    from huggingface_hub import snapshot_download

    hub = {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}
    folder = name
    if not os.path.isdir(name):
        small_files = ["*.json", "*.jinja", "*.txt", "*.model", "*adapter_model.safetensors"]
        options = {key: value for key, value in hub.items() if key != "subfolder"}
        folder = snapshot_download(name, allow_patterns=small_files, **options)
    folder = os.path.join(folder, hub.get("subfolder", ""))
    if not _has_files(folder, {}, "adapter_model.safetensors"):
        raise FileNotFoundError(f"{name} has no adapter_model.safetensors, and vlmlens loads no pickled weights.")
    adapter_config = peft.PeftConfig.from_pretrained(folder)
    base_kwargs = {key: value for key, value in model_kwargs.items() if key not in ("revision", "subfolder")}
    if adapter_config.revision:
        base_kwargs["revision"] = adapter_config.revision
    base_hub = {key: base_kwargs[key] for key in _HUB_OPTIONS if key in base_kwargs}
    base = adapter_config.base_model_name_or_path
    if not base or os.path.normpath(base) == os.path.normpath(name):
        raise ValueError(f"The adapter_config.json of {name} names no other base model. Load it with PEFT and from_hf.")

    config = _checked_config(base, base_hub)
    if _has_files(folder, {}, "processor_config.json", "preprocessor_config.json"):
        processor = _load_processor(folder, config, {}, processor_kwargs)
    else:
        processor = _load_processor(base, config, base_hub, processor_kwargs)
    adapter_config.inference_mode = True
    tuned = peft.PeftModel(_load_weights(base, config, placement, base_kwargs), adapter_config)
    report = tuned.load_adapter(folder, "default")
    _refuse_missing(name, report.missing_keys, report.unexpected_keys)
    hf = unwrapped(tuned).requires_grad_(False)
    hf.config.name_or_path = name
    return Checkpoint(hf, processor)


def _refuse_missing(name: str, missing: list[str], unexpected: Any) -> None:
    """transformers and PEFT fill in what a checkpoint lacks with fresh values, and go on."""
    if missing:
        stray = f" It has {min(unexpected)!r}, which matches nothing." if unexpected else ""
        raise ValueError(
            f"{len(missing)} weight(s) of the model are missing from {name}, such as {min(missing)!r}, so they "
            f"would be random.{stray} A model saved after torch.compile, DataParallel or PEFT has other key names."
        )
