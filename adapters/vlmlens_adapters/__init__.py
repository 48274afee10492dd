"""What differs between model families, one file each. Nothing here imports `vlmlens`."""

from vlmlens_adapters.base import BaseAdapter
from vlmlens_adapters.gemma3 import Gemma3
from vlmlens_adapters.gemma4 import Gemma4
from vlmlens_adapters.gemma4_unified import Gemma4Unified
from vlmlens_adapters.idefics2 import Idefics2
from vlmlens_adapters.idefics3 import Idefics3
from vlmlens_adapters.internvl import InternVL
from vlmlens_adapters.llava import Llava
from vlmlens_adapters.llava_next import LlavaNext
from vlmlens_adapters.llava_onevision import LlavaOnevision
from vlmlens_adapters.paligemma import PaliGemma
from vlmlens_adapters.pixtral import Pixtral
from vlmlens_adapters.qwen2_5_vl import Qwen25VL
from vlmlens_adapters.qwen2_vl import Qwen2VL
from vlmlens_adapters.qwen3_vl import Qwen3VL
from vlmlens_adapters.smolvlm import SmolVLM

__all__ = ["ADAPTERS", "DEFAULT_MODEL", "BaseAdapter"]

ADAPTERS: dict[str, type[BaseAdapter]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics2": Idefics2,
    "idefics3": Idefics3,
    "internvl": InternVL,
    "llava": Llava,
    "llava_next": LlavaNext,
    "llava_onevision": LlavaOnevision,
    "mistral3": Pixtral,
    "paligemma": PaliGemma,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen2VL,
    "qwen3_5_moe": Qwen2VL,
    "smolvlm": SmolVLM,
}

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
