"""All heads at the last token, against the other libraries and against the arithmetic."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from tests.benchmarks.measuring import Timing, agree, memory_growth, peak_rate, race, share_in_products, show, timed
from tests.benchmarks.peers import Peers
from tests.benchmarks.subjects import SCENES, SMALL, small, wide
from tests.plain import STEM, TEXT, Plain, copying
from vlmlens import FeatureStore, HookedVLM, Inputs, at, keep_runs, logit_diff, patch_sweep
from vlmlens._engine.trunk import Trunk


def swept(model, base, source, **options):
    return patch_sweep(model, base, source, "z", where=at.last, metric=logit_diff("red", "blue"), **options).scores


def layer_flops(cfg, keys):
    """One token through one block."""
    weights = cfg.d_model * (2 * (cfg.n_heads + cfg.n_key_value_heads) * cfg.d_head + 3 * cfg.d_mlp)
    return 2 * weights + 4 * cfg.n_heads * cfg.d_head * keys


def stage_flops(cfg, length):
    return cfg.n_heads * cfg.n_layers * (cfg.n_layers + 1) // 2 * layer_flops(cfg, length)


def distinct_rows(inputs, count, seed):
    """Copies of an encoded row with perturbed image features, so that no two share any work."""
    rng, (row,) = torch.Generator().manual_seed(seed), inputs.rows

    def other(picture, key):
        return replace(
            picture,
            key=key,
            features=picture.features + torch.randn(picture.features.shape, generator=rng).to(picture.features),
        )

    return Inputs.of(
        [
            replace(row, pictures=tuple(other(p, f"{seed} {n} {i}") for i, p in enumerate(row.pictures)))
            for n in range(count)
        ]
    )


def stage_alone(model, base, source, runs):
    seconds, scores = [], Trunk._together

    def watched(*arguments):
        spent, result = timed(lambda: scores(*arguments))
        seconds[-1] += spent
        return result

    with patch.object(Trunk, "_together", watched):
        for _ in range(runs):
            seconds.append(0)
            swept(model, base, source)
    return Timing.of(seconds)


def compare(plain, device, runs, bridge=None):
    from nnsight import NNsight

    model, peers = HookedVLM.from_hf(plain.hf, plain.processor), Peers(plain, SCENES)
    cfg, encoded = model.cfg, [model.encode(model.prepare(TEXT, scene, prefill=STEM)) for scene in SCENES]
    print(f"  {model}; one pair of {encoded[0].shape[1]}-token prompts")
    times, results = race({"ours": lambda: swept(model, *encoded)[0], "expert": peers.expert}, runs)
    ours, layers = results["ours"], torch.linspace(0, cfg.n_layers - 1, 3).long().tolist()
    show("Encoded: vlmlens", times["ours"])
    show("Encoded: expert HF", times["expert"], times["ours"], agree("expert HF", results["expert"], ours, cfg.dtype))
    worst = times["expert"].low / times["ours"].high
    print(f"  vlmlens's slowest run against the expert's fastest: {worst:.1f}×")

    setup, clean = timed(peers.clean_runs)
    kept = keep_runs(model, *encoded)
    again = {"ours": lambda: swept(model, *encoded, kept=kept)[0], "expert": lambda: peers.expert(clean=clean)}
    second, results = race(again, runs)
    show("On kept runs: vlmlens", second["ours"], note=agree("the kept sweep", results["ours"], ours, cfg.dtype))
    show("On kept runs: expert HF", second["expert"], second["ours"], agree("HF", results["expert"], ours, cfg.dtype))
    seconds, scores = zip(
        *(timed(lambda n=n: peers.layer_batch(n, clean, reuse=False)) for n in layers[1 - (runs > 2) :]), strict=True
    )
    note = agree("batched HF", torch.stack(scores), ours[layers[-len(scores) :]], cfg.dtype)
    show(
        "Encoded: batched HF, scaled from single layers",
        Timing.of([setup + s * cfg.n_layers for s in seconds]),
        times["ours"],
        note,
    )

    rate = peak_rate(device, cfg.dtype)
    for pairs in (1, 8) if runs > 2 else (1,):
        rows = [distinct_rows(inputs, pairs, seed) for seed, inputs in enumerate(encoded)]
        stage = stage_alone(model, *rows, runs)
        floor = pairs * stage_flops(cfg, encoded[0].shape[1]) / rate
        show(
            f"Sweep stage alone, {pairs} pair(s)",
            stage,
            note=f"{stage.median / floor:.2f}× its products at {rate / 1e9:.0f} GFLOP/s",
        )
        if device == "cpu":
            second_sweep = partial(swept, model, *rows, kept=keep_runs(model, *rows))
            print(f"    of which inside those products: {share_in_products(second_sweep):.0%}")

    pixels = Timing.of(
        [
            timed(lambda: swept(model, *(model.prepare(TEXT, x, prefill=STEM) for x in SCENES)))[0]
            for _ in range(min(runs, 3))
        ]
    )
    show("From pixels: vlmlens", pixels)
    with tempfile.TemporaryDirectory() as folder:

        def from_the_store():
            prompts = [model.prepare(TEXT, scene, prefill=STEM) for scene in SCENES]
            return swept(model, *(model.encode(inputs, store=FeatureStore(folder)) for inputs in prompts))[0]

        stored, results = race({"ours": from_the_store}, runs)
    show(
        "From pixels, features stored: vlmlens", stored["ours"], note=agree("stored", results["ours"], ours, cfg.dtype)
    )

    def sampled(name, one_head):
        heads = [(layer, n) for n, layer in enumerate(layers)]
        seconds, scores = zip(*(timed(lambda head=head: one_head(*head)) for head in heads), strict=True)
        note = agree(name, torch.stack(scores), torch.stack([ours[head] for head in heads]), cfg.dtype)
        loop = Timing.of([s * ours.numel() for s in seconds])
        note += f"; {loop.median / stored['ours'].median:.0f}× with features stored"
        show(f"From pixels: {name}, scaled from single heads", loop, pixels, note)

    sampled("HF hooks", peers.hooked_run)
    if bridge:
        sampled("TransformerLens", lambda *head: peers.transformer_lens(bridge, *head))
    traced = NNsight(plain.hf)
    sampled("nnsight", lambda *head: peers.nnsight(traced, *head))
    language = getattr(traced.model, "text_model", None) or traced.model.language_model
    seconds, scores = zip(
        *(timed(lambda: peers.expert(language)) for _ in range(min(runs, 3) - (runs < 3))), strict=True
    )
    show(
        "Encoded: nnsight, used like expert HF",
        Timing.of(seconds),
        times["ours"],
        agree("nnsight", scores[0], ours, cfg.dtype),
    )


def load_bridge(device):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(SMALL, device=device)


def sweep(device):
    """The head sweep on SmolVLM-256M"""
    compare(small(device), device, 5, load_bridge(device))


def sweep_7b(device):
    """The head sweep at Qwen2-VL-7B's width, which TransformerLens cannot load"""
    compare(wide(device), device, 2 if device == "cpu" else 5)


def box(device):
    """A resid_pre sweep at a box on SmolVLM-256M, with image splitting on"""
    plain = Plain.load(SMALL)
    plain.hf.to(device)
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    cfg = model.cfg
    store = FeatureStore(Path(tempfile.gettempdir(), "vlmlens-benchmark"))  # these 34 tiles take minutes on a CPU
    base, source = (model.encode(model.prepare(TEXT, scene, prefill=STEM), store=store) for scene in SCENES)
    where = at.box(68, 196, 188, 316)
    columns = base.select(where)[0].nonzero()[:, 0]
    length = base.shape[1]
    start = int(columns[0])
    both_runs = 2 * length * cfg.n_layers * layer_flops(cfg, length / 2)
    variants = (length - start) * cfg.n_layers * (cfg.n_layers + 1) // 2 * layer_flops(cfg, (start + length) / 2)

    def work():
        return patch_sweep(model, base, source, "resid_pre", where=where, metric=logit_diff("red", "blue")).scores[0]

    rate = peak_rate(device, cfg.dtype)
    seconds, scores = zip(*(timed(work) for _ in range(2)), strict=True)
    layer = cfg.n_layers // 2
    names = ["hook_embed", f"blocks.{layer}.hook_resid_pre"]
    embeddings = model.run_with_cache(base, names_filter=names)[1]["hook_embed"]
    values = model.run_with_cache(source, names_filter=names)[1]["resid_pre", layer]
    text_only = {"inputs_embeds": embeddings}
    expected = plain.lead(text_only, ("resid_pre", layer, copying(values, columns))) - plain.lead(text_only)
    timing = Timing.of(seconds)
    note = f"{timing.median * rate / (both_runs + variants):.2f}× its products at {rate / 1e9:.0f} GFLOP/s"
    show(
        f"{length} tokens, from column {start}",
        timing,
        note=f"{note}; {agree('HF', expected, scores[0][layer], cfg.dtype)}",
    )
    if device == "cpu":
        print(f"    of which inside products: {share_in_products(work):.0%}")


def scaling(device):
    """Ten times the trials, and ten times the image tokens, within a budget of 256 MiB"""
    plain = small(device)
    model = HookedVLM.from_hf(plain.hf, plain.processor)
    one, ten = (model.encode(model.prepare(TEXT, SCENES[:1] * count, prefill=STEM)) for count in (1, 10))
    swept(model, one, one)
    first = None
    for name, inputs, pairs in (("2 pairs", one, 2), ("20 pairs", one, 20), ("2 pairs of 10 images", ten, 2)):
        base, source = (distinct_rows(inputs, pairs, seed) for seed in (0, 1))
        with memory_growth(device) as grown:
            timing = Timing.of([timed(lambda b=base, s=source: swept(model, b, s, memory=2**28))[0] for _ in range(2)])
        length, cfg = base.shape[1], model.cfg
        flops = pairs * (stage_flops(cfg, length) + 2 * length * cfg.n_layers * layer_flops(cfg, length / 2))
        first = first or (timing.median, flops)
        show(
            name,
            timing,
            note=(
                f"time ×{timing.median / first[0]:.1f}, arithmetic ×{flops / first[1]:.1f}, memory "
                f"+{grown[0] / 2**20:.0f} MiB"
            ),
        )
