import pytest
import torch
from transformers import AutoModelForImageTextToText

import vlmlens as vl
from tests.plain import STEM, TEXT, close, copying, picture
from vlmlens import Site, at

HEADS = [(1, 0), (1, 3), (2, 2)]
PHRASE = at.text("red square")
VECTOR, BASIS = torch.linspace(-1, 2, 64), torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def runs(model, plain):
    """Our base and source, transformers' base and source, and the phrase's columns."""
    ours = [model.prepare(TEXT, picture(n), prefill=STEM) for n in (1, 2)]
    return *ours, *(plain.encode([picture(n)]) for n in (1, 2)), ours[0].select(PHRASE)[0]


def edited(model, inputs, edit):
    with model.edited(edit):
        return model(inputs)


@pytest.mark.parametrize("form", ["inputs", "cache", "activations", "whole tensors", "selected tensors"])
def test_patching_heads_across_layers(model, plain, runs, form):
    base, source, theirs, other, columns = runs
    site, cache = Site("z", heads=HEADS, where=PHRASE), model.run_with_cache(source)[1]
    if "tensors" in form:
        index = columns if "selected" in form else slice(None)
        edit = sum(
            (vl.patch(Site("z", heads=[head], where=PHRASE), cache["z", head[0]][:, index]) for head in HEADS),
            vl.Edit(),
        )
    else:
        edit = vl.patch(site, {"inputs": source, "cache": cache, "activations": vl.collect(model, source, site)}[form])
    z = plain.record(other, "z")
    close(edited(model, base, edit), plain.logits(theirs, *(("z", n, copying(z[n], (columns, h))) for n, h in HEADS)))


def test_edits_of_the_residual_stream(model, plain, runs):
    base, source, theirs, other, columns = runs
    site, there = Site("resid_pre", layers=2, where=PHRASE), plain.record(other, "resid_pre")[2][0]
    span, unit = torch.linalg.pinv(BASIS) @ BASIS, VECTOR / VECTOR.norm()
    cases = [
        (vl.ablate(site), lambda x: x * 0),
        (vl.ablate(site, mean=source), lambda x: there[columns].mean(0)),
        (vl.add(site, VECTOR, alpha=-2), lambda x: x - 2 * VECTOR),
        (vl.project_out(site, VECTOR), lambda x: x - torch.outer(x @ unit, unit)),
        (vl.remove_subspace(site, torch.cat([BASIS, BASIS[:1]])), lambda x: x - x @ span),
        (vl.swap_subspace(site, source, BASIS), lambda x: x + (there[columns] - x) @ span),
        (vl.patch(site, source, source_where=[-2, -1]), lambda x: there[-2:]),
        (vl.transform(site, torch.tanh) + vl.add(site, VECTOR), lambda x: x.tanh() + VECTOR),
    ]
    for edit, rule in cases:

        def hook(x, rule=rule):
            x[0, columns] = rule(x[0, columns])

        close(edited(model, base, edit), plain.logits(theirs, ("resid_pre", 2, hook)))


def test_moving_between_class_means_row_by_row(model, plain, tmp_path):
    data = model.prepare([TEXT] * 4, [picture(n, (40 + 20 * n, 50)) for n in range(4)], prefill=STEM)
    site = Site("mlp_out", layers=[0, 2], where=at.image())
    vl.collect(model, iter([data[:1], data[1:]]), site).class_means(torch.tensor([0, 1, 1, 0])).save(
        tmp_path / "ids.safetensors"
    )
    means = vl.ClassMeans.load(tmp_path / "ids.safetensors")
    logits = edited(model, data[:2], vl.move(site, means[[0, 1]], means[[1, 0]], alpha=[1, 3]))

    encodings = [plain.encode([row.pictures[0].image]) for row in data.rows]
    masks = [x["input_ids"] == plain.hf.config.image_token_id for x in encodings]
    pooled = torch.stack(
        [
            torch.stack([x[mask].mean(0) for x in plain.record(own, "mlp_out")])
            for own, mask in zip(encodings, masks, strict=True)
        ]
    )
    change = 3 * (pooled[[0, 3]].mean(0) - pooled[[1, 2]].mean(0))
    hooks = [("mlp_out", n, lambda x, n=n: x.add_(masks[1][..., None] * change[n])) for n in (0, 2)]
    close(logits[1:], plain.logits(encodings[1], *hooks))


def test_vectors_that_do_not_fit_are_refused(model, checkpoint, runs):
    base, site = runs[0], Site("z", layers=1, where=at.last)
    vector, twin = vl.collect(model, base, site).mean(), vl.HookedVLM.from_pretrained(checkpoint("qwen2_vl", 1))
    with pytest.raises(ValueError, match="not this model"):
        edited(twin, twin.prepare(TEXT), vl.add(site, vector))
    for edit, why in [
        (vl.add(Site("z", layers=2), vector), "not layer 2"),
        (vl.add(Site("q", layers=1), vector), "the edit is on 'q'"),
        (vl.add(Site("resid_pre"), torch.ones(63)), r"features \[64\]"),
        (vl.add(Site("resid_pre"), VECTOR, alpha=[1, 2]), "2 rows in the tensor for 1 rows"),
        (
            vl.patch(Site("z", layers=1, where=PHRASE), vl.collect(model, base, site)),
            "2 tokens in row 0 of the base but 1",
        ),
    ]:
        with pytest.raises(ValueError, match=why):
            edited(model, base, edit)


def test_resampling_draws_rows_of_the_pool_by_its_seed(model):
    pool, site = model.prepare([TEXT] * 3, [picture(n) for n in range(3)]), Site("resid_post", layers=3, where=at.last)
    batch, known = pool[[0] * 12], model(pool)[:, -1]
    first, again, other = (
        torch.cdist(edited(model, batch, vl.resample(site, pool, seed=s))[:, -1], known).min(1) for s in (0, 0, 1)
    )
    assert first.values.max() < 0.02 and set(first.indices.tolist()) == {0, 1, 2}
    assert first.indices.equal(again.indices) and not first.indices.equal(other.indices)


@pytest.mark.parametrize("family", ["llava"])
def test_knocking_out_attention_equals_a_mask_in_transformers(model, checkpoint, runs):
    base, theirs, box = runs[0], runs[2], at.box(20, 10, 45, 30)
    eager = AutoModelForImageTextToText.from_pretrained(checkpoint("llava"), attn_implementation="eager")

    def mask(_, args, kwargs):
        cut = kwargs["attention_mask"].repeat(1, 4, 1, 1)
        cut[0, 2, -1, base.select(box)[0]] = -torch.inf
        return args, kwargs | {"attention_mask": cut}

    eager.get_decoder().layers[1].self_attn.register_forward_pre_hook(mask, with_kwargs=True)
    edit = vl.knock_out(at.last, box, heads=[(1, 2)])
    close(edited(model, base, edit), eager(**theirs).logits)
    grid = vl.edit_grid(model, base, {"cut": edit}, metric=lambda logits: logits[:, -1, 7])
    close(grid.scores[0, 0] + grid.baseline[0], eager(**theirs).logits[0, -1, 7])
    with pytest.raises(ValueError, match="nothing to attend to"):
        edited(model, base, vl.knock_out(at.last, at.all))


@pytest.mark.parametrize("memory", [None, 1])
def test_a_grid_equals_a_loop_of_edited_runs(model, memory):
    inputs = model.prepare([TEXT, "What?", TEXT], [picture(1), picture(2, (30, 80)), picture(1)], prefill=STEM)
    sites = {
        "late": Site("resid_pre", layers=3, where=at.last),
        "early": Site("mlp_out", layers=[0, 1], where=PHRASE),
        "embedding": Site("embed", where=PHRASE),
        "tower": Site("vision.projected"),
    }
    edits = {
        (name, alpha): vl.add(site, VECTOR, alpha=[alpha, 1, -alpha])
        for alpha in (0.5, 2)
        for name, site in sites.items()
    }
    metric = vl.logit_diff("red", "blue")
    grid = vl.edit_grid(model, inputs, edits, metric=metric, axes=["site", "alpha"], memory=memory)
    texts = vl.generate_grid(model, inputs, edits, max_new_tokens=4, memory=memory)
    for (name, alpha), edit in edits.items():
        with model.edited(edit):
            close(
                grid.baseline + grid.scores[:, list(sites).index(name), int(alpha > 1)],
                vl.evaluate(model, inputs, metric),
            )
            assert texts[name, alpha] == model.generate(inputs, max_new_tokens=4)


def test_an_sae_is_spliced_in(model, plain, runs):
    from sae_lens import StandardSAE, StandardSAEConfig

    torch.manual_seed(0)
    sae, site = StandardSAE(StandardSAEConfig(d_in=64, d_sae=96)).requires_grad_(False), Site("resid_post", layers=1)
    close(
        edited(model, runs[0], vl.splice_sae(site, sae)),
        plain.logits(runs[2], ("resid_post", 1, lambda x: x.copy_(sae(x)))),
    )
    boosted = vl.splice_sae(site, sae, edit_features=lambda codes: codes + (torch.arange(96) == 5), keep_error=True)
    close(edited(model, runs[0], boosted), plain.logits(runs[2], ("resid_post", 1, lambda x: x.add_(sae.W_dec[5]))))


def test_random_prompts_collect_the_same_packed_or_alone(model):
    rng, words = torch.Generator().manual_seed(0), ["red", "blue", "star", "and a"]
    stems = [" ".join(words[n] for n in torch.randint(4, (1 + row % 5,), generator=rng)) for row in range(300)]
    inputs = model.prepare([TEXT] * 300, [[picture(0), None, picture(1)][row % 3] for row in range(300)], prefill=stems)
    expected = model.run_with_cache(model.encode(inputs), names_filter="blocks.3.attn.hook_q")[1]["q", 3][:, -1]
    for memory in (None, 1):
        close(vl.collect(model, inputs, Site("q", layers=3, where=at.last), memory=memory).values[:, 0, 0], expected)


@pytest.mark.parametrize("reshaping", [False, True])
def test_a_normalising_sae_on_heads_keeps_its_error(model, plain, runs, reshaping):
    from sae_lens import StandardSAE, StandardSAEConfig

    torch.manual_seed(0)
    shape = {"d_in": 64, "d_sae": 96, "reshape_activations": "hook_z" if reshaping else "none"}
    sae = StandardSAE(StandardSAEConfig(**shape, normalize_activations="constant_norm_rescale")).requires_grad_(False)
    sae.cfg.metadata.hook_name = "blocks.1.attn.hook_z"
    site = Site("z", layers=1)

    def rebuilt(z):
        z.copy_(sae(z if reshaping else z.flatten(2)).view_as(z))

    assert sae.hook_z_reshaping_mode == reshaping
    close(edited(model, runs[0], vl.splice_sae(site, sae)), plain.logits(runs[2], ("z", 1, rebuilt)))
    close(edited(model, runs[0], vl.splice_sae(site, sae, keep_error=True)), plain.logits(runs[2]))


def test_means_already_taken_are_not_averaged_again(model):
    data, site = model.prepare(["A red square", "A blue circle"]), Site("resid_pre", layers=1, where=[-8, -7])
    found = vl.collect(model, data, site)
    for mean in (found.mean(by_token=True), found.class_means(["a", "b"])[["b", "a"]]):
        close(edited(model, data, vl.ablate(site, mean=mean)), edited(model, data, vl.patch(site, mean)))
    close(edited(model, data, vl.ablate(site, mean=found)), edited(model, data, vl.patch(site, found.mean())))


@pytest.mark.parametrize("activation", ["embed", "resid_pre"])
def test_a_whole_tensor_stays_aligned_under_answers_of_different_lengths(model, activation):
    base, source = (
        model.prepare([f"A {c} square", f"And then a {c} square"], prefill="It is") for c in ("red", "blue")
    )
    site, cache = Site(activation, layers=0, where=at.text("square").shift(-1)), model.run_with_cache(source)[1]
    for answers in (["a red square", "red"], ["red", "a red square"]):
        edits = {"cache": vl.patch(site, cache), "tensor": vl.patch(site, cache[site.hook_name(0)])}
        scores = vl.edit_grid(model, base, edits, metric=vl.answer_logprob(answers)).scores
        assert scores.abs().min() > 1e-3
        close(scores[:, 1], scores[:, 0])


def test_a_generation_can_be_patched_from_another(model):
    base, source = (model.prepare(TEXT, picture(n), prefill=STEM) for n in (1, 2))
    texts, cache = model.generate_with_cache(source, max_new_tokens=4)
    site = Site("resid_post", layers=-1, where=at.last | at.generated)
    with model.edited(vl.patch(site, cache)):
        assert model.generate(base, max_new_tokens=4) == texts
    with model.edited(vl.ablate(Site("resid_post", layers=-1, where=at.generated[-1]))):
        final = model.generate_with_cache(base, max_new_tokens=4)[1]["resid_post", -1][0]
    assert final[-2].any() and not final[-1].any()
