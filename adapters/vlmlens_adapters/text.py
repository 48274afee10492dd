"""A language model with no pictures, such as the one that a VLM was made from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor

from vlmlens_adapters.base import BaseAdapter, Pixels
from vlmlens_adapters.geometry import Boxes, Size, nowhere
from vlmlens_adapters.parts import Ends


class TextProcessor:
    """A tokenizer that answers as a VLM's processor does."""

    image_token = None

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.image_processor = BaseImageProcessor()
        self.chat_template = tokenizer.chat_template or plain_template("", "")

    def __call__(self, text: Any, images: None = None, **options: Any) -> Any:
        return self.tokenizer(text, **options)

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        if self.tokenizer.chat_template:  # which expects plain strings
            messages = [{**each, "content": "".join(part["text"] for part in each["content"])} for each in messages]
        return self.tokenizer.apply_chat_template(
            messages, **{"tokenize": False, "chat_template": self.chat_template} | options
        )


class TextOnly(BaseAdapter):
    decoder_types: tuple[str, ...] = ()
    takes_pictures = False

    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__(hf, processor if isinstance(processor, TextProcessor) else TextProcessor(processor))

    def decoder_ends(self) -> Ends:
        device = self.hf.get_input_embeddings().weight.device
        tokens = torch.ones(1, 2, dtype=torch.long, device="cpu" if device.type == "meta" else device)
        return replace(super().decoder_ends(), **logit_treatment(self.hf, {"input_ids": tokens}))

    def tower_blocks(self) -> list[tuple[nn.Module, nn.Module]]:
        return []

    def tower_shape(self) -> tuple[int, int]:
        return 0, 0

    def pixels(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(f"This {self.hf.config.model_type} model reads text alone, so it takes no picture.")

    def token_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return nowhere(0)

    def patch_boxes(self, pixels: Pixels, size: Size) -> Boxes:
        return nowhere(0)


def plain_template(image: str, video: str) -> str:
    """For a model without chat turns. A space parts the turns."""
    return (
        "{% for message in messages %}{{ '' if loop.first else ' ' }}{% for part in message['content'] %}"
        f"{{{{ {json.dumps({'image': image, 'video': video})}.get(part['type'], part['text']) }}}}"
        "{% endfor %}{% endfor %}"
    )


@torch.no_grad()
def logit_treatment(hf: Any, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the model makes of a tiny logit and of a huge one shows their multiplier and their cap."""
    tiny, huge = 2.0**-12, 2.0**30

    def planted(module: nn.Module, args: Any, logits: Tensor) -> Tensor:
        logits = torch.full_like(logits, tiny, dtype=torch.float32)
        logits[..., 1] = huge
        return logits

    with hf.get_output_embeddings().register_forward_hook(planted):
        small, large = hf(**inputs, use_cache=False).logits[0, -1, :2].tolist()
    return {"logit_multiplier": round(small / tiny, 6), "logit_cap": large if large < 2**16 else None}
