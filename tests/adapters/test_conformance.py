"""What every family must do."""

import pytest
import torch
from transformers import DynamicCache

from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import (
    Edit,
    HookedVLM,
    Site,
    add,
    at,
    check_parity,
    collect,
    generate_grid,
    logit_attribution,
    logit_diff,
    patch_sweep,
)

pytestmark = pytest.mark.parametrize("family", FAMILIES)

WIDE, TALL = picture(1, (90, 41)), picture(2, (37, 80))
CASES = [[], [WIDE], [TALL, WIDE]]


@pytest.mark.parametrize("images", CASES, ids=["text", "one", "two"])
@pytest.mark.parametrize("prefill", [None, STEM], ids=["open", "prefilled"])
def test_ids_residuals_and_logits_match_transformers(model, plain, images, prefill):
    inputs, encoding = model.prepare(TEXT, images, prefill=prefill), plain.encode(images, prefill=prefill)
    assert inputs.tokens.equal(encoding["input_ids"])
    logits, cache = model.run_with_cache(inputs)
    for layer, expected in enumerate(plain.record(encoding, "resid_post")):
        close(cache["resid_post", layer], expected)
    close(logits, plain.logits(encoding))
    close(model(model.encode(inputs)), logits, 1e-5)


def test_bfloat16_errs_about_as_much_as_transformers(checkpoint, family, plain):
    exact = plain.logits(plain.encode([WIDE]))
    theirs = Plain.load(checkpoint(family), torch.bfloat16).logits(plain.encode([WIDE]))
    model = HookedVLM.from_pretrained(checkpoint(family), dtype=torch.bfloat16)
    ours, cache = model.run_with_cache(model.prepare(TEXT, WIDE, prefill=STEM))
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()
    assert cache["z", 1].dtype == torch.bfloat16 and cache["pattern", 1].dtype == torch.float32


def test_each_row_of_a_mixed_batch_equals_its_solo_run(model):
    texts = [TEXT, "What?", TEXT + " Answer with the color only."]
    batch = model.prepare(texts, CASES, prefill=[STEM, None, "a"])
    logits, cache = model.run_with_cache(batch, names_filter="blocks.1.attn.hook_rot_k")
    written = model.generate(batch, max_new_tokens=4)
    for row in range(3):
        solo, own = model.run_with_cache(batch[row], names_filter="blocks.1.attn.hook_rot_k")
        close(logits[row, batch.mask[row]], solo[0])
        close(cache["rot_k", 1][row, batch.mask[row]], own["rot_k", 1][0])
        assert model.generate(batch[row], max_new_tokens=4) == [written[row]]


@pytest.mark.parametrize("activation", ["z", "q", "k"])
def test_an_edit_equals_the_same_torch_hook(model, plain, activation):
    def edit(x, hook=None):
        x[:, 3:, -1] = x[:, 3:, -1] * -2 + 0.5

    ours = model.run_with_hooks(
        model.prepare(TEXT, WIDE, prefill=STEM), fwd_hooks=[(f"blocks.1.attn.hook_{activation}", edit)]
    )
    close(ours, plain.logits(plain.encode([WIDE]), (activation, 1, edit)))
    assert (ours - plain.logits(plain.encode([WIDE]))).abs().max() > 0.01


def test_every_hook_fires_and_changes_the_logits(model, family):
    inputs = model.prepare(TEXT, picture(0, (32, 32)), prefill=STEM)
    clean, encoded = model(inputs), model.encode(inputs)
    for name in model.hook_dict:
        is_undone = name.endswith("ln1.hook_scale") and "gemma4" in family  # it norms queries, keys and values again
        if not name.startswith(("blocks.2", "blocks.3")) and not is_undone:

            def disturb(x, hook):
                return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).add(0.5)

            changed = model.run_with_hooks(inputs if "vision" in name else encoded, fwd_hooks=[(name, disturb)])
            assert (changed - clean).abs().max() > 1e-3, name


def test_names_hold_what_they_say(model, plain):
    logits, cache = model.run_with_cache(inputs := model.prepare(TEXT, WIDE), names_filter=lambda name: True)
    close(logits, model(inputs))  # watching changes nothing
    for layer, block in enumerate(model.blocks):
        close(cache["resid_pre", layer] + cache["attn_out", layer], cache["resid_mid", layer])
        written = cache["mlp_out", layer] + cache.cache_dict.get(f"blocks.{layer}.hook_per_layer_out", 0)
        scalar = getattr(plain.layers[layer], "layer_scalar", 1)
        close((cache["resid_mid", layer] + written) * scalar, cache["resid_post", layer])
        heads = cache["result", layer].sum(2) + block.attn.b_O
        close(
            plain.layers[layer].post_attention_layernorm(heads) if block.ln1_post else heads, cache["attn_out", layer]
        )
    for layer in plain.layers_with("q"):
        close(cache["attn_scores", layer].softmax(-1), cache["pattern", layer], 1e-6)
    without_windows = None if model.decoder.has_linear_attention else DynamicCache()
    rotated = plain.hf(**plain.encode([WIDE], prefill=None), past_key_values=without_windows).past_key_values
    for layer in plain.layers_with("k"):
        close(cache["rot_k", layer].transpose(1, 2), rotated.layers[layer].keys)
    patches, cfg = inputs.patch_boxes.shape[1], model.cfg
    for layer in range(cfg.n_vision_layers):
        assert cache[f"vision.blocks.{layer}.hook_resid_post"].shape == (1, patches, cfg.d_vision)
        assert cache[f"vision.blocks.{layer}.attn.hook_z"].shape[:3] == (1, patches, cfg.n_vision_heads)
    assert cfg.n_vision_layers >= 2 or cfg.family == "gemma4_unified"
    close(cache["vision.hook_projected"][0], cache["hook_embed"][inputs.select(at.image())])


@pytest.mark.parametrize("name", ["hook_resid_pre", "hook_resid_mid", "hook_resid_post"])
def test_patching_a_whole_residual_gives_the_other_run(model, name):
    expected, cache = model.run_with_cache(model.prepare(TEXT, picture(1)))
    past_the_stream = [other for other in model.hook_dict if other.endswith(("per_layer_in", "hook_rot_k", "hook_v"))]
    past_the_stream = past_the_stream if model.decoder.lending_layers else []
    hooks = [([f"blocks.2.{name}", *past_the_stream], lambda x, hook: cache[hook.name])]
    close(model.run_with_hooks(model.prepare(TEXT, picture(2)), fwd_hooks=hooks), expected)


@pytest.mark.parametrize("images", CASES[1:], ids=["one", "two"])
def test_greedy_text_equals_transformers(model, plain, images):
    assert model.generate(model.prepare(TEXT, images, prefill=STEM), max_new_tokens=8) == [
        plain.generate(plain.encode(images), 8)
    ]


def test_edited_generation_is_the_same_with_and_without_the_cache(model):
    inputs = model.encode(model.prepare([TEXT, "What?"], [WIDE, TALL], prefill=STEM))
    vector = torch.randn(64, generator=torch.Generator().manual_seed(0))
    places = [at.text("red square") | at.last, at.generated, at.image() | at.generated]
    edits = {n: add(Site("resid_pre", layers=1, where=where), vector, alpha=3) for n, where in enumerate(places)}
    grid = generate_grid(model, inputs, edits | {"none": Edit()}, max_new_tokens=5)
    assert grid["none"] == model.generate(inputs, max_new_tokens=5)
    for label, edit in edits.items():
        with model.edited(edit):
            assert (
                model.generate(inputs, max_new_tokens=5)
                == model.generate(inputs, max_new_tokens=5, use_cache=False)
                == grid[label]
            )
    assert grid[1] != grid["none"]


def test_a_sweep_from_the_image_tokens_equals_plain_hooks(model, plain):
    base, source = plain.encode([picture(1)]), plain.encode([picture(2)])
    ours, theirs = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (1, 2))
    mask = ours.select(at.image())
    expected = [
        plain.lead(base, ("resid_pre", layer, lambda x, other=other: x.masked_scatter_(mask[..., None], other[mask])))
        for layer, other in enumerate(plain.record(source, "resid_pre"))
    ]
    sweep = patch_sweep(model, ours, theirs, "resid_pre", where=at.image(), metric=logit_diff("red", "blue"))
    close(sweep.scores[0], torch.stack(expected) - plain.lead(base))


def test_rows_packed_by_their_shared_start_equal_solo_runs(model):
    stems = [STEM, STEM + " blue circle and a", "In this image there is a green star", STEM, "a"]
    inputs = model.prepare([TEXT] * 5, [WIDE, WIDE, WIDE, WIDE, [TALL, WIDE]], prefill=stems)
    found = collect(model, inputs, Site("resid_post", where=at.index([-2, -1])))
    for row in range(5):
        _, cache = model.run_with_cache(inputs[row], names_filter=lambda name: name.endswith("resid_post"))
        close(found.values[row], torch.stack([cache["resid_post", layer][0, -2:] for layer in range(4)]))


def test_attributions_sum_to_the_logit(model, plain):
    effects = logit_attribution(model, model.prepare(TEXT, WIDE, prefill=STEM), "red", minus="blue")
    total = effects.heads.sum() + effects.mlps.sum() + effects.embedding + effects.biases
    close(total[0], plain.lead(plain.encode([WIDE])))
    close(effects.logit, total)


def test_decompositions_of_the_stream_sum(model):
    _, cache = model.run_with_cache(model.prepare([TEXT, "red"], [WIDE, TALL], prefill=STEM))
    real = cache.inputs.mask
    has_neurons = all(sizes.d_mlp for sizes in model.cfg.layers)
    for options, whole in (({}, cache["resid_post", 3]), ({"layer": 3, "mlp_input": True}, cache["resid_mid", 3])):
        close(cache.decompose_resid(**options).sum(0)[real], whole[real])
        parts, labels = cache.get_full_resid_decomposition(**options, expand_neurons=has_neurons, return_labels=True)
        close(parts.sum(0)[real], whole[real], 2e-4)
        assert len(labels) == len(parts)
    heads, labels = cache.stack_head_results(pos_slice=-1, apply_ln=True, return_labels=True)
    effects = logit_attribution(model, cache.inputs, "red").heads
    ratios = (heads @ model.tokens_to_residual_directions(" red"))[:, 0] / effects[0][effects[0] != 0]
    assert ratios.std() < 1e-2 and (model.decoder.ends.logit_cap or abs(ratios.mean() - 1) < 1e-2)


def test_no_call_changes_a_later_one(model, plain):
    model.generate(model.prepare(TEXT, [TALL, WIDE]), max_new_tokens=2)
    close(model(model.prepare(TEXT, prefill=STEM)), plain.logits(plain.encode()))


def test_the_parity_check_passes(model):
    comparisons = check_parity(model)
    assert len(comparisons) == 3 * (model.cfg.n_layers + 4) and all(c.passed for c in comparisons)
