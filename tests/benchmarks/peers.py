"""The head sweep as other libraries do it, each in the strongest form that we know."""

import torch
from transformers import DynamicCache

from tests.plain import copying


class Peers:
    """Every method returns the patched logit difference, less the base's."""

    def __init__(self, plain, images):
        self.plain, self.decoder = plain, plain.hf.get_decoder()
        self.encodings = [plain.encode([image]).to(plain.hf.device) for image in images]
        self.heads = plain.layers[0].self_attn.o_proj.in_features // plain.d_head(0)
        self.embedded = []
        with self.decoder.register_forward_pre_hook(
            lambda _, args, kwargs: self.embedded.append(kwargs), with_kwargs=True
        ):
            self.baseline, self.source = plain.lead(self.encodings[0]), plain.record(self.encodings[1], "z")

    def lead(self, logits):
        return (logits[:, -1, self.plain.token("red")] - logits[:, -1, self.plain.token("blue")]).float()

    def hooked_run(self, layer, head):
        with self.plain.hooked(("z", layer, copying(self.source[layer], (-1, head)))):
            return self.lead(self.plain.hf(**self.encodings[0], logits_to_keep=1).logits)[0] - self.baseline

    def transformer_lens(self, bridge, layer, head):
        def patch(z, hook):
            z[0, -1, head] = self.source[layer][0, -1, head]

        pixels = {key: x for key, x in self.encodings[0].items() if key != "input_ids"}
        logits = bridge.run_with_hooks(
            self.encodings[0]["input_ids"], fwd_hooks=[(f"blocks.{layer}.attn.hook_z", patch)], **pixels
        )
        return self.lead(logits)[0] - self.baseline

    def nnsight(self, traced, layer, head):
        """`traced` wraps the whole model."""
        own = slice(head * self.plain.d_head(0), (head + 1) * self.plain.d_head(0))
        language = getattr(traced.model, "text_model", None) or traced.model.language_model
        with traced.trace(**self.encodings[0], logits_to_keep=1):
            language.layers[layer].self_attn.o_proj.input[0, -1, own] = self.source[layer][0, -1, head]
            logits = traced.lm_head.output.save()
        return self.lead(logits)[0] - self.baseline

    def _arguments(self, which, rows=1, columns=slice(None)):
        embeds, positions = self.embedded[which]["inputs_embeds"], self.embedded[which].get("position_ids")
        if positions is not None:
            positions = positions[..., columns].expand(*positions.shape[:-2], rows, -1)
        return {"inputs_embeds": embeds[:, columns].expand(rows, -1, -1), "position_ids": positions}

    def _score(self, output):
        return self.lead(self.plain.hf.lm_head(output.last_hidden_state[:, -1:]))

    def clean_runs(self):
        """From kept image embeddings: the source's head outputs, the base's score and its KV cache."""
        source = []
        with self.plain.hooked(*(("z", n, lambda z: source.append(z[0, -1])) for n in range(len(self.plain.layers)))):
            self.decoder(**self._arguments(1), use_cache=False)
        base = self.decoder(**self._arguments(0), use_cache=True)
        return source, self._score(base), base.past_key_values

    def layer_batch(self, layer, clean, *, reuse, traced=None):
        """A layer's heads in one batch. With `reuse`, only the last token is rerun. `traced` wraps the decoder."""
        (source, baseline, past), each = clean, torch.arange(self.heads)
        arguments = self._arguments(0, self.heads, slice(-1, None) if reuse else slice(None)) | {"use_cache": reuse}
        if reuse:
            cache = arguments["past_key_values"] = DynamicCache()
            for number, kept in enumerate(past.layers):
                cache.update(*(x[:, :, :-1].expand(self.heads, -1, -1, -1) for x in (kept.keys, kept.values)), number)

        def patch(z):
            z[each, -1, each] = source[layer]

        if traced is None:
            with self.plain.hooked(("z", layer, patch)):
                return self._score(self.decoder(**arguments)) - baseline
        with traced.trace(**arguments):
            patch(traced.layers[layer].self_attn.o_proj.input.unflatten(-1, (self.heads, -1)))
            final = traced.norm.output.save()
        return self.lead(self.plain.hf.lm_head(final)) - baseline

    def expert(self, traced=None, clean=None):
        clean = clean or self.clean_runs()
        return torch.stack(
            [self.layer_batch(layer, clean, reuse=True, traced=traced) for layer in range(len(self.plain.layers))]
        )
