"""SmolVLM2: Idefics3's layout under another model type. Its processor needs num2words."""

from vlmlens_adapters.idefics3 import Idefics3


class SmolVLM(Idefics3):
    extra = ("num2words", "smolvlm2")
