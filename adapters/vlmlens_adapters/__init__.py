"""What differs between model families, one file each. Nothing here imports `vlmlens`."""

from vlmlens_adapters.base import BaseAdapter
from vlmlens_adapters.idefics2 import Idefics2
from vlmlens_adapters.idefics3 import Idefics3
from vlmlens_adapters.llava import Llava
from vlmlens_adapters.llava_next import LlavaNext
from vlmlens_adapters.llava_onevision import LlavaOnevision
from vlmlens_adapters.qwen2_5_vl import Qwen25VL
from vlmlens_adapters.qwen2_vl import Qwen2VL
from vlmlens_adapters.qwen3_vl import Qwen3VL
from vlmlens_adapters.smolvlm import SmolVLM

__all__ = ["ADAPTERS", "DEFAULT_MODEL", "BaseAdapter"]

ADAPTERS: dict[str, type[BaseAdapter]] = {
    "idefics2": Idefics2,
    "idefics3": Idefics3,
    "llava": Llava,
    "llava_next": LlavaNext,
    "llava_onevision": LlavaOnevision,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "smolvlm": SmolVLM,
}

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
