"""The oracle: plain transformers with torch hooks, sharing no code and no modules with vlmlens."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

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

    def mixer(self, layer):
        return getattr(self.layers[layer], "self_attn", None) or self.layers[layer].linear_attn

    def d_head(self, layer):
        return getattr(self.mixer(layer), "head_dim", None) or self.mixer(layer).head_v_dim

    def layers_with(self, activation):
        return [layer for layer in range(len(self.layers)) if self.place(activation, layer)[0] is not None]

    def _prefix_and_suffix(self, images, text, prefill):
        tokenizer = self.processor.tokenizer
        if not images:
            return tokenizer(f"<s>{text}\n", prefill, return_token_type_ids=True, return_tensors="pt")
        found = self.processor(
            text="<image>" * len(images) + text, images=[images], suffix=prefill, return_tensors="pt"
        )
        by_token = ("input_ids", "attention_mask", "token_type_ids")
        kept = {name: found[name][:, : -1 if prefill else None] for name in by_token}  # a suffix gets an end token
        return kept | {"pixel_values": found["pixel_values"]}

    def encode(self, images=(), text=TEXT, prefill=STEM):
        if self.hf.config.model_type == "paligemma":
            return self._prefix_and_suffix(list(images), text, prefill)
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": parts}]
        messages += [{"role": "assistant", "content": [{"type": "text", "text": prefill}]}] * bool(prefill)
        ending = {"continue_final_message": bool(prefill), "add_generation_prompt": not prefill}
        return self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **ending
        )

    def token(self, word):
        return self.processor.tokenizer.encode(f"a {word}", add_special_tokens=False)[-1]

    def place(self, activation, layer):
        block = self.layers[layer]
        attention = self.mixer(layer)

        def first(parent, *names):
            return next((getattr(parent, name) for name in names if getattr(parent, name, None) is not None), None)

        projection = first(attention, "o_proj", "out_proj")
        mlp_norm = first(block, "post_feedforward_layernorm")
        return {
            "resid_pre": (block, "input"),
            "resid_post": (block, "output"),
            "attn_out": (block.post_attention_layernorm if mlp_norm else projection, "output"),
            "mlp_out": (mlp_norm or block.mlp, "output"),
            "mlp_post": (None if hasattr(block, "experts") else first(block.mlp, "down_proj"), "input"),
            "z": (projection, "input"),
            "q": (first(attention, "q_norm", "q_proj"), "output"),
            "k": (first(attention, "k_norm", "k_proj"), "output"),
            "v": (first(attention, "v_norm", "v_proj"), "output"),
        }[activation]

    @contextmanager
    def hooked(self, *hooks):
        """Each hook is (activation, layer, fn), and fn edits a copy in place: [batch, pos, (head,) features]."""

        def edit(activation, layer, fn, x):
            copy = x.clone()
            if isinstance(self.place(activation, layer)[0], Gemma3RMSNorm) and x.ndim == 4:  # heads come first
                fn(copy.transpose(1, 2))
            else:
                fn(copy.view(*x.shape[:2], -1, self.d_head(layer)) if activation in ("q", "k", "v", "z") else copy)
            return copy

        with ExitStack() as stack:
            for activation, layer, fn in hooks:
                (module, side), own = self.place(activation, layer), partial(edit, activation, layer, fn)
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
        """One tensor a layer, or None for a layer that has no such activation."""
        seen = [None] * len(self.layers)

        def keep(layer, x):
            seen[layer] = x.clone()

        self.logits(encoding, *hooks, *((activation, n, partial(keep, n)) for n in self.layers_with(activation)))
        return seen

    def lead(self, encoding, *hooks, words=("red", "blue")):
        logits = self.logits(encoding, *hooks)[0, -1]
        return logits[self.token(words[0])] - logits[self.token(words[1])]

    def generate(self, encoding, count):
        if self.hf.config.model_type == "gemma4_unified":  # its `generate` masks otherwise than its `forward`
            written = []
            while len(written) < count and self.processor.tokenizer.eos_token_id not in written:
                written.append(int(self.logits(self.continued(encoding, written))[0, -1].argmax()))
            return self.text(written)
        ids = self.hf.generate(**encoding, max_new_tokens=count, do_sample=False)[0, encoding["input_ids"].shape[1] :]
        return self.text(ids.tolist())

    def continued(self, encoding, more):
        ids = encoding["input_ids"]
        additions = {"input_ids": list(more), "attention_mask": [1] * len(more)}
        kind_of_text = [int(self.hf.config.model_type == "paligemma")] * len(more)
        return {
            name: torch.cat([x, x.new_tensor([additions.get(name, kind_of_text)])], 1) if x.shape == ids.shape else x
            for name, x in encoding.items()
        }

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


def verdicts(result):
    return [claim["verdict"] for claim in result.claims]
