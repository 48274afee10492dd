"""What conversion costs when nothing is patched."""

import subprocess
import sys

import torch
from vlmlens_adapters import DEFAULT_MODEL

from tests.benchmarks.measuring import agree, race, show
from tests.benchmarks.subjects import SCENES, SMALL, small
from tests.benchmarks.sweep import load_bridge
from tests.plain import STEM, TEXT
from vlmlens import Edit, HookedVLM, at, drop_tokens, evaluate, logit_diff


def forward(device):
    """A forward pass, caching every residual, and generation, on SmolVLM-256M"""
    from nnsight import NNsight

    plain, bridge, traced = small(device), load_bridge(device), NNsight(small(device).hf)
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    inputs, encoding = model.prepare(TEXT, SCENES[0], prefill=STEM), plain.encode(SCENES[:1]).to(device)
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    pixels = {key: x for key, x in encoding.items() if key != "input_ids"}

    def with_nnsight():
        kept = []
        with traced.trace(**encoding):
            for layer in traced.model.text_model.layers:
                kept.append(layer.output)
        return kept[-1]

    story, text = model.prepare("Tell a long story."), plain.encode(text="Tell a long story.", prefill=None).to(device)
    races = {
        "Forward from pixels": {"vlmlens": lambda: model(inputs), "transformers": lambda: plain.logits(encoding)},
        "Every residual": {
            "vlmlens": lambda: model.run_with_cache(inputs, names_filter=names)[1][names[-1]],
            "TransformerLens": lambda: bridge.run_with_cache(encoding["input_ids"], names_filter=names, **pixels)[1][
                names[-1]
            ],
            "nnsight": with_nnsight,
        },
        "Generating 32 tokens": {
            "vlmlens": lambda: model.generate(story, max_new_tokens=32)[0],
            "transformers": lambda: plain.generate(text, 32),
        },
    }
    for title, methods in races.items():
        times, results = race(methods, 5)
        show(f"{title}: vlmlens", times["vlmlens"])
        for name in list(methods)[1:]:
            ours, theirs = results["vlmlens"], results[name]
            if isinstance(ours, str):
                assert ours == theirs, (ours, theirs)
            size = 1 if isinstance(ours, str) else max(1, float(ours.abs().max()) / 30)  # residuals reach the thousands
            note = "same text" if isinstance(ours, str) else agree(name, theirs / size, ours / size, torch.float32)
            show(f"{title}: {name}", times[name], times["vlmlens"], note)


def loading(device):
    """Peak memory of loading SmolVLM-500M in a new process"""
    loaders = {
        "transformers": (
            "from transformers import AutoProcessor, Idefics3ForConditionalGeneration as Model",
            "kept = AutoProcessor.from_pretrained(name), Model.from_pretrained(name, dtype='float32', "
            f"device_map='{device}')",
        ),
        "vlmlens": (
            "from vlmlens import HookedVLM",
            f"kept = HookedVLM.from_pretrained(name, dtype='float32', device_map='{device}')",
        ),
    }
    peak = "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    for name, (imports, load) in loaders.items():
        script = "\n".join([f"name = {DEFAULT_MODEL!r}", imports, peak, load, peak])
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        imported, loaded = (int(kilobytes) / 1024 for kilobytes in done.stdout.split())
        print(f"  {name:<14}{loaded:.0f} MiB, of which imports {imported:.0f}")


def dropping(device):
    """The decoder's pass over about 1,000 image tokens on SmolVLM-256M, with nine in ten dropped after layer 2"""
    model = HookedVLM.from_pretrained(SMALL, device=device)
    inputs = model.encode(model.prepare(TEXT, SCENES[0], prefill=STEM))

    def run(edit):
        with model.edited(edit):
            return evaluate(model, inputs, logit_diff("red", "blue"))

    pruned = drop_tokens(at.image(), after_layer=2, keep=0.1)
    times, _ = race({"pruned": lambda: run(pruned), "whole": lambda: run(Edit())}, 3)
    show(f"{int(inputs.select(at.image()).sum())} image tokens, pruned", times["pruned"])
    show("With every token", times["whole"], times["pruned"])
