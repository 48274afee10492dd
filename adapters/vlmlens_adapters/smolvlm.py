"""SmolVLM2: Idefics3's layout under another model type. Its processor needs num2words."""

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.idefics3 import Idefics3


class SmolVLM(Idefics3):
    extra = ("num2words", "smolvlm2")
    takes_video = True

    def clip_pixels(self, output: Pixels) -> Pixels:
        return {"pixel_values": output["pixel_values"].transpose(0, 1)}  # each frame is one tile
