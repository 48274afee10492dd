"""Finding the tower of an unknown model, and running all that comes before its decoder."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vlmlens_adapters.base import Pixels
from vlmlens_adapters.parts import UnsupportedModelError
from vlmlens_adapters.twins import stream_in, twin_of

_ATTENTION_OUTPUTS = ("out_proj", "o_proj", "proj", "projection_layer", "projection", "wo")


class _Reached(BaseException):
    """Carries the decoder's arguments out of the model."""


class Block(NamedTuple):
    module: nn.Module
    attention: Any
    projection: nn.Module
    returns_a_tuple: bool
    is_flat: bool  # its attention has the patches in the block's own order


class Hollow(NamedTuple):
    """A run in which the tower's blocks pass their input on, so that no token is mixed with another."""

    values: list[Tensor]
    streams: dict[nn.Module, Tensor]  # by block, of those that ran
    embeddings: Tensor


def handed_to_the_decoder(hf: Any, pixels: Pixels) -> dict[str, Any]:
    """The model is run as transformers runs it, and stopped there."""

    def stop(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
        raise _Reached(options)

    try:
        with hf.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            hf(**on_the_model(hf, pixels), use_cache=False)
    except _Reached as reached:
        return reached.args[0]
    raise UnsupportedModelError("it does not call its decoder")


def on_the_model(hf: Any, pixels: Pixels) -> Pixels:
    embedding = hf.get_input_embeddings().weight
    device = "cpu" if embedding.is_meta else embedding.device  # if it is offloaded, accelerate moves the inputs
    return {name: x.to(device, embedding.dtype if is_picture(name) else None) for name, x in pixels.items()}


def is_picture(name: str) -> bool:
    return "pixel_values" in name


def blocks_that_run(hf: Any, pixels: Pixels) -> list[Block]:
    """Those of the largest stack of attention blocks outside the decoder."""
    inside = set(hf.get_decoder().modules())
    stacks = [module for module in hf.modules() if isinstance(module, nn.ModuleList) and module not in inside]
    shapes: dict[nn.Module, torch.Size] = {}
    outputs: dict[nn.Module, Any] = {}

    def note(module: nn.Module, args: Any, options: Any, output: Any) -> None:
        shapes[module], outputs[module] = stream_in(args, options).shape, isinstance(output, tuple)

    parts = {block: found for stack in stacks for block in stack if (found := next(_attentions(block), None))}
    with ExitStack() as hooks, torch.no_grad():
        for block, (_, projection) in parts.items():
            for module in (block, projection):
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        handed_to_the_decoder(hf, pixels)
    ran = [[block for block in stack if block in shapes] for stack in stacks]
    largest = max(ran, key=lambda blocks: sum(shapes[block].numel() for block in blocks), default=[])
    return [Block(block, *parts[block], outputs[block], shapes[block] == shapes[parts[block][1]]) for block in largest]


def hollow_run(hf: Any, blocks: list[Block], pixels: Pixels) -> Hollow:
    """Any other block of their class is left out too, since video may have a tower of its own."""
    pixels = {name: x.float().clone().requires_grad_() if is_picture(name) else x.clone() for name, x in pixels.items()}
    streams = {}

    def pass_on(module: nn.Module, *args: Any, **options: Any) -> Any:
        x = stream_in(args, options)
        streams[module] = x.flatten(0, -2).clone()  # the patches are then part of the graph in this form
        x = streams[module].view(x.shape)
        return (x, None) if blocks[0].returns_a_tuple else x

    kinds = {type(block.module) for block in blocks}
    stand_ins: Any = {module: partial(pass_on, module) for module in hf.modules() if type(module) in kinds}
    stand_ins[hf.get_decoder()] = None
    embeddings = handed_to_the_decoder(twin_of(hf, stand_ins), pixels)["inputs_embeds"]
    return Hollow([x for name, x in pixels.items() if is_picture(name)], streams, embeddings)


def _attentions(block: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    for name, attention in block.named_children():
        if name in ("attn", "self_attn", "attention"):
            yield from (
                (attention, getattr(attention, each)) for each in _ATTENTION_OUTPUTS if hasattr(attention, each)
            )
