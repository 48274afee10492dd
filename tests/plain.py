"""The oracle: plain transformers with torch hooks, sharing no code and no modules with vlmlens."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

TEXT, STEM = "Describe the image.", "In this image there is a red square and a"


def picture(seed, size=(70, 50)):
    cells = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size)


def close(ours, theirs, atol=1e-4):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=atol, rtol=0, check_dtype=False)


class Plain:
    @classmethod
    def load(cls, folder, dtype=torch.float32, **processor_options):
        hf = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).requires_grad_(False)
        return cls(hf, AutoProcessor.from_pretrained(folder, **processor_options))

    def __init__(self, hf, processor):
        self.hf, self.processor = hf, processor
        self.layers = self.hf.get_decoder().layers
        self.d_head = self.layers[0].self_attn.head_dim

    def encode(self, images=(), text=TEXT, prefill=STEM):
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": parts}]
        messages += [{"role": "assistant", "content": [{"type": "text", "text": prefill}]}] * bool(prefill)
        ending = {"continue_final_message": bool(prefill), "add_generation_prompt": not prefill}
        return self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **ending
        )

    def token(self, word):
        return self.processor.tokenizer.encode(f"a {word}", add_special_tokens=False)[-1]

    def _place(self, activation, layer):
        block = self.layers[layer]
        attention = block.self_attn
        return {
            "resid_pre": (block, "input"),
            "resid_post": (block, "output"),
            "attn_out": (attention.o_proj, "output"),
            "mlp_out": (block.mlp, "output"),
            "mlp_post": (block.mlp.down_proj, "input"),
            "z": (attention.o_proj, "input"),
            "q": (getattr(attention, "q_norm", attention.q_proj), "output"),
            "k": (getattr(attention, "k_norm", attention.k_proj), "output"),
            "v": (attention.v_proj, "output"),
        }[activation]

    @contextmanager
    def hooked(self, *hooks):
        """Each hook is (activation, layer, fn), and fn edits a copy in place: [batch, pos, (head,) features]."""

        def edit(activation, fn, x):
            copy = x.clone()
            fn(copy.view(*x.shape[:2], -1, self.d_head) if activation in ("q", "k", "v", "z") else copy)
            return copy

        with ExitStack() as stack:
            for activation, layer, fn in hooks:
                (module, side), own = self._place(activation, layer), partial(edit, activation, fn)
                if side == "input":
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda _, args, f=own: (f(args[0]), *args[1:]))
                    )
                else:
                    stack.enter_context(module.register_forward_hook(lambda _, args, x, f=own: f(x)))
            yield

    def logits(self, encoding, *hooks):
        with self.hooked(*hooks):
            return self.hf(**encoding, use_cache=False).logits

    def record(self, encoding, activation, *hooks):
        """One tensor a layer."""
        seen = []
        self.logits(
            encoding, *hooks, *((activation, n, lambda x: seen.append(x.clone())) for n in range(len(self.layers)))
        )
        return seen

    def lead(self, encoding, *hooks, words=("red", "blue")):
        logits = self.logits(encoding, *hooks)[0, -1]
        return logits[self.token(words[0])] - logits[self.token(words[1])]

    def generate(self, encoding, count):
        ids = self.hf.generate(**encoding, max_new_tokens=count, do_sample=False)[0, encoding["input_ids"].shape[1] :]
        return self.text(ids.tolist())

    def text(self, ids):
        """What these tokens add to a text that is already begun, so with any leading space."""
        start = [self.token("red")]
        decode = partial(self.processor.tokenizer.decode, skip_special_tokens=True)
        return decode(start + ids).removeprefix(decode(start))


def copying(source, index):
    """A hook for `Plain` that copies `source[0][index]` in."""

    def hook(x):
        x[0][index] = source[0][index] if isinstance(source, torch.Tensor) else source

    return hook
