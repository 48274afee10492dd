"""Edge patching in plain transformers: each receiver's input is summed anew from its senders."""

from contextlib import ExitStack

import torch


def run(plain, encoding, patched=(), source=None):
    """The lead of "red" over "blue", and what each receiver read. `patched` edges are named as they print."""
    patched = set(patched)
    written = {}  # the input is whatever else the stream holds, so it includes later image features
    read_by = {}

    def read(receiver, stream):
        outputs = read_by[receiver] = written | {"input": stream - sum(written.values(), torch.zeros_like(stream))}
        return sum(source[receiver][name] if f"{name} → {receiver}" in patched else x for name, x in outputs.items())

    def hooks_of(layer, block):
        attention = plain.mixer(layer)
        d_head = plain.d_head(layer)
        output_projection, _ = plain.place("z", layer)
        n_heads = output_projection.in_features // d_head
        has_four_norms = hasattr(block, "pre_feedforward_layernorm")
        stream = {}

        def by_head(linear, count, label, role):
            heads = []
            for head in range(count):
                normed = block.input_layernorm.forward(read(f"L{layer}{label}{head} {role}", stream["before"]))
                heads.append(linear.forward(normed).chunk(count, dim=-1)[head])
            return torch.cat(heads, dim=-1)

        def heads_write(module, args):
            weights = module.weight.split(d_head, dim=1)
            bias = 0 if module.bias is None or not has_four_norms else module.bias / n_heads
            for head, (z, weight) in enumerate(zip(args[0].split(d_head, dim=-1), weights, strict=True)):
                written[f"L{layer}H{head}"] = z @ weight.T + bias

        def heads_are_normed(module, args, output):
            for head in range(n_heads):
                written[f"L{layer}H{head}"] = written[f"L{layer}H{head}"] * (output / args[0])

        def mlp_reads(module, args):
            stream["read by the MLP"] = read(f"L{layer} MLP", args[0].view_as(stream["before"]))
            return stream["read by the MLP"].view_as(args[0])

        def mlp_writes(module, args, output):
            written[f"L{layer} MLP"] = written.get(f"L{layer} MLP", 0) + output

        def own_input_arrives(module, args):
            read_by[layer] = args[1]
            return args[0], source[layer] if f"input → L{layer} MLP" in patched else args[1]

        def gate_reads(module, args):
            return stream["read by the MLP"] + written[f"L{layer} MLP"]

        def stream_is_scaled(module, args, output):
            written.update({name: x * module.layer_scalar for name, x in written.items()})

        yield block.input_layernorm.register_forward_pre_hook(lambda _, args: stream.update(before=args[0]))
        if hasattr(block, "linear_attn"):
            receiver = f"L{layer} linear attention"
            yield block.input_layernorm.register_forward_pre_hook(lambda _, args: read(receiver, args[0]))
        else:
            yield attention.q_proj.register_forward_hook(lambda linear, *_: by_head(linear, n_heads, "H", "query"))
        if keys := getattr(attention, "k_proj", None):
            n_keys = keys.out_features // d_head
            yield keys.register_forward_hook(lambda *_: by_head(keys, n_keys, "KV", "key"))
            if attention.v_proj:
                yield attention.v_proj.register_forward_hook(lambda linear, *_: by_head(linear, n_keys, "KV", "value"))
            else:
                yield attention.v_norm.register_forward_pre_hook(
                    lambda _, args: by_head(keys, n_keys, "KV", "value").view_as(args[0])
                )
        yield output_projection.register_forward_pre_hook(heads_write)

        readers = ["pre_feedforward_layernorm", "pre_feedforward_layernorm_2", "router"]
        for name in readers if has_four_norms else ["post_attention_layernorm"]:
            if hasattr(block, name):
                yield getattr(block, name).register_forward_pre_hook(mlp_reads)
        if has_four_norms:
            yield block.post_attention_layernorm.register_forward_hook(heads_are_normed)
        yield plain.place("mlp_out", layer)[0].register_forward_hook(mlp_writes)
        if hasattr(block, "post_per_layer_input_norm"):
            yield block.register_forward_pre_hook(own_input_arrives)
            yield block.per_layer_input_gate.register_forward_pre_hook(gate_reads)
            yield block.post_per_layer_input_norm.register_forward_hook(mlp_writes)
        if hasattr(block, "layer_scalar"):
            yield block.register_forward_hook(stream_is_scaled)

    with ExitStack() as stack:
        for layer, block in enumerate(plain.layers):
            for handle in hooks_of(layer, block):
                stack.enter_context(handle)
        final_norm = plain.hf.get_decoder().norm
        stack.enter_context(final_norm.register_forward_pre_hook(lambda _, args: read("logits", args[0])))
        return plain.lead(encoding), read_by
