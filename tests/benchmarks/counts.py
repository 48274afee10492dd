"""What a GPU would be asked to do, counted on the simulated accelerator."""

import torch
import transformers as tf

from tests import checkpoints
from tests.accelerator import simulated
from tests.benchmarks.measuring import Timing, timed
from tests.plain import STEM, TEXT, picture
from vlmlens import HookedVLM, at, logit_diff, patch_sweep


def counts(device):
    """Kernels, syncs, uploads and the host's time, on a narrow model with Qwen2-VL-7B's 28 layers of 28 heads"""
    config, processor = checkpoints.config_and_processor("qwen2_vl")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 0, 0]}
    sizes = {"hidden_size": 56, "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    text = config.text_config.to_dict() | sizes | {"rope_parameters": rope, "intermediate_size": 8, "layer_types": None}
    vision = config.vision_config.to_dict() | {"hidden_size": 56}
    config = tf.Qwen2VLConfig(**config.to_dict() | {"text_config": text, "vision_config": vision})
    torch.manual_seed(0)
    model = HookedVLM.from_hf(tf.AutoModelForImageTextToText.from_config(config).requires_grad_(False), processor)

    def pair():
        return [model.encode(model.prepare(TEXT, picture(seed), prefill=STEM)) for seed in (0, 1)]

    def sweep():
        patch_sweep(model, base, source, "z", where=at.last, metric=logit_diff("red", "blue"))

    base, source = pair()
    sweep()
    host = Timing.of([timed(sweep)[0] for _ in range(5)])
    print(f"  The host's time for a sweep of all heads at the last token, with next to no arithmetic: {host}")

    model.to("sim:0")
    base, source = pair()
    tallies = {}
    for name, work in {
        "sweep": sweep,
        "2 tokens": lambda: model.generate(base, max_new_tokens=2),
        "3 tokens": lambda: model.generate(base, max_new_tokens=3),
    }.items():
        simulated.counts.clear()
        work()
        tallies[name] = simulated.counts.copy()
    for name, tally in {
        "That sweep": tallies["sweep"],
        "A generation step": tallies["3 tokens"] - tallies["2 tokens"],
    }.items():
        print(f"  {name}: {tally['ops']} kernels, {tally['syncs']} syncs, {tally['uploads']} uploads")
