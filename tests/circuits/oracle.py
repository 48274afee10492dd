"""Edge patching in plain transformers: each receiver's input is summed anew from its senders."""

from contextlib import ExitStack

import torch


def run(plain, encoding, patched=(), source=None):
    """The lead of "red" over "blue", and what each sender wrote. `patched` edges are named as they print."""
    patched = set(patched)
    written = {}  # the input is whatever else the stream holds, so it includes later image features
    inputs = {}

    def read(receiver, stream):
        outputs = dict(written)
        outputs["input"] = inputs[receiver] = stream - sum(written.values(), torch.zeros_like(stream))
        theirs = source and source[0] | {"input": source[1][receiver]}
        return sum(theirs[name] if f"{name} → {receiver}" in patched else x for name, x in outputs.items())

    def hooks_of(layer, block):
        attention = block.self_attn
        stream = {}

        def projected(label, role):
            def hook(module, args, output):
                heads = output.clone().unflatten(-1, (-1, plain.d_head))
                for head in range(heads.shape[2]):
                    normed = block.input_layernorm.forward(read(f"L{layer}{label}{head} {role}", stream["before"]))
                    heads[:, :, head] = module.forward(normed).view_as(heads)[:, :, head]
                return heads.flatten(2)

            return hook

        def heads_write(module, args):
            weights = module.weight.split(plain.d_head, dim=1)
            for head, (z, weight) in enumerate(zip(args[0].split(plain.d_head, dim=-1), weights, strict=True)):
                written[f"L{layer}H{head}"] = z @ weight.T

        yield block.input_layernorm.register_forward_pre_hook(lambda _, args: stream.update(before=args[0]))
        yield attention.q_proj.register_forward_hook(projected("H", "query"))
        yield attention.k_proj.register_forward_hook(projected("KV", "key"))
        yield attention.v_proj.register_forward_hook(projected("KV", "value"))
        yield attention.o_proj.register_forward_pre_hook(heads_write)
        yield block.post_attention_layernorm.register_forward_pre_hook(lambda _, args: read(f"L{layer} MLP", args[0]))
        yield block.mlp.register_forward_hook(lambda _, args, output: written.update({f"L{layer} MLP": output}))

    with ExitStack() as stack:
        for layer, block in enumerate(plain.layers):
            for handle in hooks_of(layer, block):
                stack.enter_context(handle)
        final_norm = plain.hf.get_decoder().norm
        stack.enter_context(final_norm.register_forward_pre_hook(lambda _, args: read("logits", args[0])))
        return plain.lead(encoding), (written, inputs)
