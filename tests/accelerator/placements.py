"""The ways in which a model can lie on the simulated devices."""

from contextlib import contextmanager
from enum import StrEnum

import torch
from accelerate import dispatch_model

from tests.accelerator import simulated
from tests.plain import Plain
from vlmlens import HookedVLM


class Placement(StrEnum):
    ONE_DEVICE = "one device"
    TWO_DEVICES = "two devices"
    OFFLOADED = "offloaded"
    BFLOAT16 = "bfloat16"
    NO_FLOAT64 = "no float64"

    @property
    def dtype(self):
        return torch.bfloat16 if self is Placement.BFLOAT16 else torch.float32


@contextmanager
def placed(folder, placement):
    plain = Plain.load(folder, dtype=placement.dtype)
    if placement in (Placement.TWO_DEVICES, Placement.OFFLOADED):
        dispatch_model(plain.hf, _device_map(plain, placement), main_device="sim:0")
    else:
        plain.hf.to("sim:0")
    simulated.rules.float64 = placement is not Placement.NO_FLOAT64
    try:
        yield HookedVLM.from_hf(plain.hf, plain.processor)
    finally:
        simulated.rules.float64 = True


def _device_map(plain, placement):
    """The later layers and the unembedding lie on a second device, or wait on the CPU."""
    elsewhere = "sim:1" if placement is Placement.TWO_DEVICES else "cpu"
    decoder = plain.hf.get_decoder()
    moved = [*decoder.layers[2:], decoder.norm]
    if plain.hf.lm_head.weight is not decoder.embed_tokens.weight:
        moved.append(plain.hf.lm_head)
    places = {}

    def visit(prefix, module):
        places.update({prefix + name: "sim:0" for name, _ in module.named_parameters(recurse=False)})
        for name, child in module.named_children():
            if child in (plain.hf.model, decoder, decoder.layers):
                visit(f"{prefix}{name}.", child)
            else:
                places[prefix + name] = elsewhere if child in moved else "sim:0"

    visit("", plain.hf)
    return places
