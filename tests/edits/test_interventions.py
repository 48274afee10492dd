"""The field's interventions, each against plain transformers."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from PIL import Image, ImageDraw, ImageFilter
from torch.overrides import TorchFunctionMode

import vlmlens as vl
from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, Plain, close, picture
from vlmlens import Edit, HookedVLM, Site, at

METRIC = vl.logit_diff("red", "blue")
BOX = at.box(10, 10, 40, 30)
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def eager(checkpoint, family):
    plain = Plain.load(checkpoint(family))
    plain.hf.set_attn_implementation("eager")
    return plain


@contextmanager
def patterns_changed(modules, change):
    """`change(key, pattern)` gets each softmax inside these attention modules, and may change it in place."""

    class Softmax(TorchFunctionMode):
        key = None

        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if self.key is not None and function is torch.nn.functional.softmax:
                change(self.key, output)
            return output

    with ExitStack() as stack, Softmax() as mode:
        for key, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, key=key: setattr(mode, "key", key)))
            stack.enter_context(module.register_forward_hook(lambda *_: setattr(mode, "key", None)))
        yield


def rows_of(model):
    return model.prepare([TEXT, "What?"], [picture(1), picture(2, (40, 90))], prefill=STEM)


def same_on_every_path(model, edit, inputs=None):
    """Alone or in a batch, open or in a grid, under a sweep, and generating with or without the cache."""
    inputs = inputs or rows_of(model)
    plain = vl.evaluate(model, inputs, METRIC)
    probe = vl.ablate(Site("z", heads=[(3, 1)], where=at.last))
    grid = vl.edit_grid(model, inputs, {"edit": edit, "both": edit + probe, "other": probe}, metric=METRIC).scores
    written = vl.generate_grid(model, inputs, {"edit": edit, "none": Edit()}, max_new_tokens=3)
    with model.edited(edit):
        close(vl.evaluate(model, inputs, METRIC) - plain, grid[:, 0])
        close(vl.evaluate(model, inputs, METRIC, memory=1) - plain, grid[:, 0])
        close(
            vl.ablation_sweep(model, inputs, "z", where=at.last, metric=METRIC).scores[:, 3, 1], grid[:, 1] - grid[:, 0]
        )
        assert written["edit"] == model.generate(inputs, max_new_tokens=3)
        assert written["edit"] == model.generate(inputs, max_new_tokens=3, use_cache=False)
        assert written["edit"] == vl.generate_grid(model, inputs, {0: Edit()}, max_new_tokens=3)[0]
    assert grid[:, 0].abs().min() > 1e-4


@every_family
def test_scaled_attention(model, eager):
    inputs, layers = model.prepare(TEXT, picture(1), prefill=STEM), eager.layers_with("q")
    keys = inputs.select(at.image())[0]

    def scale(layer, pattern):
        pattern[0, 1, -1, keys] *= 3
        pattern[0, 1, -1] /= pattern[0, 1, -1].sum()

    edit = vl.scale_attention(at.last, at.image(), 3, heads=[(layer, 1) for layer in layers])
    with patterns_changed({layer: eager.mixer(layer) for layer in layers}, scale):
        expected = eager.logits(eager.encode([picture(1)]))
    with model.edited(edit):
        close(model(inputs), expected)
    same_on_every_path(model, vl.scale_attention(at.last | at.generated, at.image(), 3, layers=layers))


@every_family
def test_patched_and_frozen_attention(model, eager):
    base, source = (model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (1, 2))
    keys, seen = base.select(at.image())[0], {}
    modules = {layer: eager.mixer(layer) for layer in eager.layers_with("q")}

    def put(layer, pattern):
        row, given = pattern[0, :, -1], seen[layer][0, :, -1, keys]
        row[:, ~keys] *= (1 - given.sum(1, keepdim=True)) / row[:, ~keys].sum(1, keepdim=True)
        row[:, keys] = given

    with patterns_changed(modules, seen.__setitem__):
        eager.logits(eager.encode([picture(2)]))
    with patterns_changed(modules, put):
        expected = eager.logits(eager.encode([picture(1)]))
    with model.edited(vl.patch_attention(at.last, at.image(), source, layers=list(modules))):
        close(model(base), expected)

    frozen = vl.freeze_attention(at.prompt, at.all, layers=list(modules)) + vl.ablate(Site("mlp_out", layers=0))
    name = "blocks.3.attn.hook_pattern"
    with model.edited(frozen):
        under_the_edit = model.run_with_cache(base, names_filter=name)[1][name]
    close(under_the_edit, model.run_with_cache(base, names_filter=name)[1][name])
    same_on_every_path(model, frozen)


@pytest.mark.parametrize("family", ["llava"])
def test_attention_in_the_tower(model, eager):
    base, source = (model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (1, 2))
    keys, seen = base.select(BOX, axis="patch")[0], {}
    tower = eager.hf.model.vision_tower
    modules = {1: getattr(tower, "vision_model", tower).encoder.layers[1].self_attn}

    def scale(layer, pattern):
        pattern[..., keys] *= 0.2
        pattern /= pattern.sum(-1, keepdim=True)

    with patterns_changed(modules, seen.__setitem__):
        eager.logits(eager.encode([picture(2)]))
    for edit, change in {
        vl.scale_attention(at.all, BOX, 0.2, layers=1, tower=True): scale,
        vl.patch_attention(at.all, at.all, source, layers=1, tower=True): lambda _, pattern: pattern.copy_(seen[1]),
    }.items():
        with patterns_changed(modules, change):
            expected = eager.logits(eager.encode([picture(1)]))
        with model.edited(edit):
            close(model(base), expected)
    same_on_every_path(model, vl.knock_out(at.all, BOX, tower=True))


def test_a_raw_hook_selects_keys_while_generating(model):
    def cut(scores, hook):
        return scores.masked_fill(
            hook.select(at.last | at.generated)[:, None, :, None] & hook.select_keys(at.image())[:, None, None],
            -torch.inf,
        )

    inputs = rows_of(model)
    with model.hooks([(lambda name: name.endswith("attn_scores"), cut)]):
        hooked = model.generate(inputs, max_new_tokens=6)
    with model.edited(vl.knock_out(at.last | at.generated, at.image())):
        assert hooked == model.generate(inputs, max_new_tokens=6)
    assert hooked != model.generate(inputs, max_new_tokens=6)


def without_tokens(eager, encoding, dropped_after):
    """The last logits, where `dropped_after` gives for some layers the tokens that no later layer has."""

    def gone(layer):
        return (
            sum(
                (mask for after, mask in dropped_after.items() if after < layer),
                torch.zeros(encoding["input_ids"].shape[1]),
            )
            > 0
        )

    def hide(layer, pattern):
        pattern[..., ~gone(layer), :] *= ~gone(layer)
        pattern /= pattern.sum(-1, keepdim=True)

    def thin(layer, module, args, options):
        return args, options | {"hidden_states": options["hidden_states"][:, ~gone(layer)], "attention_mask": None}

    def restore(layer, module, args, output):
        full = output.new_zeros(1, len(gone(layer)), output.shape[2])
        full[:, ~gone(layer)] = output
        return full

    with ExitStack() as stack:
        stack.enter_context(patterns_changed({layer: eager.mixer(layer) for layer in eager.layers_with("q")}, hide))
        for layer in set(range(4)) - set(eager.layers_with("q")):  # linear attention is run on the shorter row
            stack.enter_context(
                eager.mixer(layer).register_forward_pre_hook(lambda *args, n=layer: thin(n, *args), with_kwargs=True)
            )
            stack.enter_context(eager.mixer(layer).register_forward_hook(lambda *args, n=layer: restore(n, *args)))
        return eager.logits(encoding)[0, -1]


@every_family
def test_dropped_tokens(model, eager, monkeypatch):
    inputs, encoding = model.prepare(TEXT, picture(1), prefill=STEM), eager.encode([picture(1)])
    some, picture_tokens = at.image()[1::2], inputs.select(at.image())[0]
    widths = []
    with (
        model.edited(vl.drop_tokens(some, after_layer=0)),
        model.blocks[3].attn.o_proj.register_forward_hook(lambda _, args, x: widths.append(x.shape[1])),
    ):
        close(model(inputs)[0, -1], without_tokens(eager, encoding, {0: inputs.select(some)[0]}))
    assert widths == [inputs.shape[1] - inputs.select(some).sum()]

    seen = {}
    with patterns_changed({1: eager.mixer(1)}, seen.__setitem__):
        eager.logits(encoding)
    attention = seen[1][0, :, -1].mean(0).masked_fill(~picture_tokens, -1)
    least_seen = picture_tokens.index_fill(
        0, attention.argsort(descending=True, stable=True)[: round(int(picture_tokens.sum()) / 4)], False
    )
    edit = vl.drop_tokens(at.image(), after_layer=1, keep=0.25)
    with model.edited(edit):
        logits, cache = model.run_with_cache(inputs)
    close(logits[0, -1], without_tokens(eager, encoding, {1: least_seen}))
    assert not cache["resid_post", 3][0, least_seen].any() and not cache["pattern", 3][..., least_seen].any()
    same_on_every_path(model, edit)


def test_tokens_are_dropped_in_stages_and_gradients_pass(model):
    stages = vl.drop_tokens(at.image()[:2], after_layer=0) + vl.drop_tokens(at.image(), after_layer=2, keep=0.5)
    same_on_every_path(model, stages + vl.scale_attention(at.last, at.image(), 2))
    base, source = (model.prepare(TEXT, picture(seed), prefill=STEM) for seed in (1, 2))
    with model.edited(stages):
        small, large = (vl.attribution_sweep(model, base, source, "z", metric=METRIC, memory=size) for size in (1, 1e9))
    close(small.scores, large.scores)
    with pytest.raises(ValueError, match="last token"), model.edited(vl.drop_tokens(at.all, after_layer=1)):
        model(base)


@every_family
def test_contrastive_decoding(model, plain):
    inputs, other = (model.prepare(TEXT, images, prefill=STEM) for images in ([picture(1)], []))
    ours, theirs, written = plain.encode([picture(1)]), plain.encode(), []
    for step in range(4):
        own, against = (plain.logits(plain.continued(each, written))[0, -1] for each in (ours, theirs))
        logits = (2.5 * own - 1.5 * against).masked_fill(own.softmax(0) < 0.2 * own.softmax(0).max(), -torch.inf)
        if not step:
            first = logits
        written.append(int(logits.argmax()))
    with model.edited(vl.contrast_logits(other, alpha=1.5, cutoff=0.2)):
        close(model(inputs)[0, -1], first, 3e-4)
        assert plain.text(written).startswith(model.generate(inputs, max_new_tokens=4)[0])
    same_on_every_path(model, vl.contrast_logits(vl.noise_pixels(), cutoff=0))


def test_a_contrast_scores_whole_answers_and_a_function_of_the_logits(model, plain):
    inputs, other = rows_of(model), model.prepare(TEXT, prefill=STEM)
    edits = {"none": Edit(), "contrast": vl.contrast_logits(other, cutoff=0), "after": vl.ablate(Site("z", layers=3))}
    by_function = vl.edit_grid(
        model, inputs, edits, metric=lambda x: x[:, 0, plain.token("red")] - x[:, 0, plain.token("blue")], memory=1
    )
    close(by_function.scores, vl.edit_grid(model, inputs, edits, metric=METRIC).scores)
    tokens = plain.processor.tokenizer.encode(" purple", add_special_tokens=False)
    own, against = (
        plain.logits(plain.continued(each, tokens[:-1]))[0, -len(tokens) :]
        for each in (plain.encode([picture(1)]), plain.encode())
    )
    with model.edited(edits["contrast"]):
        close(
            vl.evaluate(model, inputs[0], vl.answer_logprob("purple"))[0],
            (2 * own - against).log_softmax(-1)[range(len(tokens)), tokens].sum(),
        )


@every_family
def test_a_blanked_box(model, plain):
    blanked = picture(1)
    ImageDraw.Draw(blanked).rectangle((10, 10, 39, 29), fill="red")
    inputs, edit = model.prepare(TEXT, picture(1), prefill=STEM), vl.blank_pixels(BOX, color="red")
    with model.edited(edit):
        close(model(model.encode(inputs)), plain.logits(plain.encode([blanked])))
    close(model(vl.repainted(inputs, edit)), plain.logits(plain.encode([blanked])))
    same_on_every_path(model, edit)


def test_each_edit_of_pixels_changes_its_region_alone(model):
    task = vl.Task.of([{"image": picture(1), "question": TEXT, "answer": "red", "box": [10, 10, 40, 30]}])
    inputs, inside = model.prepare(task), np.zeros((50, 70), dtype=bool)
    inside[10:30, 10:40] = True

    def pixels(edit):
        return np.asarray(vl.repainted(inputs, edit).pictures[0].image).astype(int)

    own, blurred = np.asarray(picture(1)), np.asarray(picture(1).filter(ImageFilter.GaussianBlur(4)))
    assert (pixels(vl.blur_pixels(at.object, radius=4)) == np.where(inside[..., None], blurred, own)).all()
    assert (pixels(vl.blank_pixels(~at.mask(inside), color=(0, 0, 0))) == own * inside[..., None]).all()
    assert (pixels(vl.paste_pixels(BOX, picture(2)))[10:30, 10:40] == np.asarray(picture(2).resize((30, 20)))).all()
    noise = pixels(vl.noise_pixels(BOX, strength=0.02)) - own
    assert not noise[~inside].any() and abs(noise[inside].std() - 5.1) < 0.4
    source = vl.repainted(inputs, vl.paste_pixels(at.object, Image.new("RGB", (4, 4), "blue")))
    assert (
        vl.patch_sweep(model, vl.Pairs.of(inputs, source, "red", "blue"), "resid_pre", where=at.object).scores[0, 0]
        != 0
    )


@every_family
def test_a_patch_from_another_layer_or_model(model, plain, checkpoint, family):
    tuned, theirs = HookedVLM.from_pretrained(checkpoint(family, 1)), Plain.load(checkpoint(family, 1))
    inputs, encoding = rows_of(model), plain.encode([picture(1)])
    mask = inputs[0].select(at.image())

    def expected(states, layer):
        patched = plain.lead(encoding, ("resid_pre", layer, lambda x: x.masked_scatter_(mask[..., None], states[mask])))
        return patched - plain.lead(encoding)

    own, other = (each.record(encoding, "resid_pre") for each in (plain, theirs))
    options = {"where": at.image(), "metric": METRIC, "layers": [1, 2]}
    back = vl.patch_sweep(model, inputs, inputs, "resid_pre", source_layer=[2, 3], **options)
    assert list(back.axes) == ["layer", "source_layer"]
    close(back.scores[0], torch.tensor([[expected(own[source], layer) for source in (2, 3)] for layer in (1, 2)]))
    across = vl.patch_sweep(model, inputs, inputs, "resid_pre", source_model=tuned, **options)
    close(across.scores[0], torch.tensor([expected(other[layer], layer) for layer in (1, 2)]))
    same_on_every_path(
        model, vl.patch(Site("resid_pre", layers=1, where=at.image()), inputs, source_layer=3, source_model=tuned)
    )


def test_sources_of_other_sizes(model, plain):
    images = [picture(3, (90, 40)), picture(4, (30, 30))]
    base, source = rows_of(model), model.prepare([TEXT] * 2, images, prefill=STEM)
    theirs, encoding = plain.record(plain.encode(images[:1]), "resid_pre")[2], plain.encode([picture(1)])
    patched = plain.lead(encoding, ("resid_pre", 2, lambda x: x[:, -1].copy_(theirs[:, -1])))
    close(
        vl.patch_sweep(model, base, source, "resid_pre", where=at.last, metric=METRIC).scores[0, 2],
        patched - plain.lead(encoding),
    )


def test_leace_equals_its_reference_and_hides_the_concept_from_probes(model):
    labels = ["red", "blue", "green"] * 40
    fillers = np.random.default_rng(0).choice(["cat", "dog", "star", "one", "ring", "moon", "left", "gold"], (120, 6))
    inputs = model.prepare([f"{label} {' '.join(words)}" for label, words in zip(labels, fillers, strict=True)])
    site = Site("resid_post", layers=1, where=at.question)
    recorded = vl.collect(model, inputs, site)
    x = recorded.in_layer(1).flatten(0, 1).double()
    one_hot = torch.eye(3).repeat(40, 1).repeat_interleave(recorded.values.shape[2], 0).double()
    is_token = x.isfinite().all(1)
    reference = LeaceEraser.fit(
        x[is_token], one_hot[is_token], shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
    )
    before = vl.probe_sweep(model, inputs, labels, layers=1, where=at.question, shuffles=5)
    with model.edited(vl.erase_concept(site, recorded, labels)):
        close(vl.collect(model, inputs, site).in_layer(1).flatten(0, 1)[is_token], reference(x[is_token]))
        after = vl.probe_sweep(model, inputs, labels, layers=1, where=at.question, shuffles=5)
    assert before[1].accuracy.mean > 0.9 > 0.5 > before[1].chance.high and after[1].accuracy.mean < 0.45
    assert (
        before.predict(model, model.prepare([f"{label} cat dog star one ring moon" for label in labels[:3]]), 1)
        == labels[:3]
    )


@every_family
def test_a_watched_generation_equals_one_pass_over_its_text(model, eager):
    inputs = rows_of(model)
    found = vl.watch_generation(
        model, inputs, attention={"picture": at.image()}, lens=True, activation="resid_post", max_new_tokens=4
    )
    assert found.texts == model.generate(inputs, max_new_tokens=4)
    steps, seen = found.rows[0], {}
    count, encoding = len(steps.tokens), eager.continued(eager.encode([picture(1)]), steps.tokens[:-1])
    with patterns_changed({3: eager.mixer(3)}, seen.__setitem__):
        states, logits = eager.record(encoding, "resid_post"), eager.logits(encoding)
    close(steps.activations[:, 2], states[2][0, -count:])
    close(
        steps.attention[:, 3, : seen[3].shape[1], 0],
        seen[3][0, :, -count:][..., inputs[0].select(at.image())[0].nonzero()[:, 0]].sum(-1).T,
    )
    close(steps.probabilities[:, 3], logits[0, -count:].softmax(-1).amax(-1))
    assert len(found.frame()) == 4 * sum(len(row.tokens) for row in found.rows)


def test_a_rows_sample_is_the_same_in_any_batch_and_can_be_resampled(model):
    inputs, options = rows_of(model), {"temperature": 1.0, "max_new_tokens": 6, "seed": 3}
    together = model.generate(inputs + inputs[0], **options)
    assert (
        together[:2] == [model.generate(inputs[row], **options)[0] for row in range(2)] and together[2] != together[0]
    )
    grid = vl.generate_grid(
        model, inputs + inputs[0], {0: Edit(), 1: vl.ablate(Site("z", layers=3))}, memory=1, **options
    )
    assert grid[0] == together != grid[1]
    greedy = vl.watch_generation(model, inputs, lens=True, max_new_tokens=5)
    assert all(map(str.endswith, greedy.texts, model.generate(greedy.before(2), max_new_tokens=3)))

    logits = model(inputs[0])[0, -1]
    drawn = vl.generate_grid(
        model, model.encode(inputs[[0] * 400]), {0: Edit()}, temperature=1.0, top_k=2, max_new_tokens=1
    )[0]
    assert (
        abs(drawn.count(model.generate(inputs[0], max_new_tokens=1)[0]) / 400 - logits.topk(2).values.softmax(0)[0])
        < 0.08
    )


@every_family
def test_direct_effects_by_region_sum_to_each_heads_and_vanish_when_it_cannot_read(model):
    inputs, regions = rows_of(model), {"picture": at.image(), "words": at.text("red square")}
    effects = vl.logit_attribution(model, inputs, "red", minus="blue", regions=regions)
    is_split = effects.regions.scores.isfinite().all(-1)
    close(effects.regions.scores.sum(-1)[is_split], effects.heads[is_split])
    with model.edited(vl.knock_out(at.last, regions["words"], layers=3)):
        scores = vl.logit_attribution(model, inputs, "red", regions=regions).regions.scores[:, 3]
    assert not scores[..., 1].nan_to_num().any() and scores.nan_to_num().any()


def test_a_planted_register_is_found(model):
    inputs = model.prepare(TEXT, picture(1))
    assert not vl.find_registers(model, inputs).mask.any()
    with model.edited(vl.transform(Site("vision.resid_post", layers=1, where=at.image()[5]), lambda x: 50 * x)):
        found = vl.find_registers(model, inputs)
    assert found.frame()[["patch", "layer"]].values.tolist() == [[5, 1]] and 0 < found.attention[0, 2] < 1
