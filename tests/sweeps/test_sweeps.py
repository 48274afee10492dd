from itertools import product

import pytest
import torch

from tests.plain import STEM, TEXT, close, copying, picture
from vlmlens import (
    HookedVLM,
    Site,
    Sweep,
    ablate,
    ablation_sweep,
    add,
    answer_logprob,
    at,
    attribution_sweep,
    evaluate,
    keep_runs,
    kl_divergence,
    logit_diff,
    logit_margin,
    patch,
    patch_sweep,
    path_sweep,
    recovery,
)
from vlmlens._model.decoder.block import Block
from vlmlens._model.identity import ModelIdentity

METRIC = logit_diff("red", "blue")
ROWS = [(TEXT, picture(1), picture(2)), ("What?", picture(3, (40, 90)), picture(4, (40, 90)))]


@pytest.fixture
def pair(model):
    texts, bases, sources = map(list, zip(*ROWS, strict=True))
    return model.prepare(texts, bases, prefill=STEM), model.prepare(texts, sources, prefill=STEM)


@pytest.fixture
def encodings(plain):
    return [(plain.encode([base], text), plain.encode([source], text)) for text, base, source in ROWS]


def looped(plain, base, sources, activation, columns, score, *held):
    """One plain run for each head or layer. `sources` has a tensor, or a number, for each layer."""
    heads = [[n] for n in range(plain.record(base, activation)[0].shape[2])] if activation in "qkvz" else [[]]
    scores = [
        [score(base, *held, (activation, layer, copying(x, (columns, *head)))) for head in heads]
        for layer, x in enumerate(sources)
    ]
    return (torch.tensor(scores) - score(base, *held)).squeeze(-1)


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
@pytest.mark.parametrize("activation", ["z", "q", "k", "v", "resid_pre", "attn_out", "mlp_out"])
@pytest.mark.parametrize("where", [at.last, at.text("red square") | at.image()[2:5]], ids=["last", "scattered"])
def test_a_sweep_equals_a_loop_of_torch_hooks(model, plain, pair, encodings, activation, where):
    sweep = patch_sweep(model, *pair, activation, where=where, metric=METRIC)
    for row, (base, source) in enumerate(encodings):
        columns = pair[0][row].select(where)[0]
        close(sweep.scores[row], looped(plain, base, plain.record(source, activation), activation, columns, plain.lead))
        close(sweep.baseline[row], plain.lead(base))
    assert sweep.scores.abs().max() > 1e-3


def test_the_source_can_be_read_at_other_positions(model, plain):
    texts = "What is the red star?", "Describe the image. What is the blue circle?"
    base, source = (model.prepare(text, picture(1), prefill=STEM) for text in texts)
    here, there = at.text("star"), at.text("circle")
    ours, theirs = (plain.encode([picture(1)], text) for text in texts)
    moved = [x.clone() for x in plain.record(ours, "z")]
    for own, x in zip(moved, plain.record(theirs, "z"), strict=True):
        own[base.select(here)] = x[source.select(there)]
    expected = looped(plain, ours, moved, "z", base.select(here)[0], plain.lead)
    assert expected.abs().max() > 1e-3

    options = {"where": here, "source_where": there, "metric": METRIC}
    close(patch_sweep(model, base, source, "z", **options).scores[0], expected)
    estimate = attribution_sweep(model, base, source, "z", rescore=1, **options)
    close(estimate.exact.scores[0, 0], expected[estimate.top(1, by="absolute")[0]])
    regions = {"where": {"last": at.last, "word": here}, "source_where": {"word": there}, "metric": METRIC}
    close(patch_sweep(model, base, source, "z", **regions).scores[0, ..., 1], expected)
    with pytest.raises(ValueError, match=r"In the source.*source_where"):
        patch_sweep(model, base, source, "z", where=here, metric=METRIC)
    with pytest.raises(ValueError, match="form of `where`"):
        patch_sweep(model, base, source, "z", **regions | {"source_where": {"other": there}})


@pytest.mark.parametrize(("name", "advice"), [("blocks.0.attn.hook_z", "nearest is 'z'"), ("pattern", "knock_out")])
def test_a_hook_name_given_as_a_site_gets_advice(name, advice):
    with pytest.raises(ValueError, match=advice):
        Site(name)


@pytest.mark.parametrize("memory", [1, 2_000_000])
def test_the_memory_budget_changes_nothing(model, pair, memory):
    options = {"where": at.each([at.all, at.text("red")]), "metric": logit_diff(["red", "green"], ["blue", "red"])}
    close(
        patch_sweep(model, *pair, "z", memory=memory, **options).scores,
        patch_sweep(model, *pair, "z", **options).scores,
    )


def test_a_sweep_does_only_the_work_that_the_patch_can_change(model, pair, monkeypatch):
    images, tokens, embed = [], [], model.adapter.embed
    monkeypatch.setattr(model.adapter, "embed", lambda pixels: images.append(1) or embed(pixels))
    monkeypatch.setattr(model.unembed, "forward", None)
    for block in model.blocks:
        monkeypatch.setattr(
            block.mlp, "forward", lambda x, run=block.mlp.forward: tokens.append(x.shape[:2].numel()) or run(x)
        )
    base, source = pair[0][[0, 0]], pair[1][0]
    patch_sweep(model, base, source, "z", where=at.last, metric=METRIC)
    assert len(images) == 2
    assert tokens == [2 * base.shape[1]] * 4 + [2 * (1 + 4 * layers) for layers in (1, 2, 3, 4)]


@pytest.mark.parametrize("activation", ["z", "k", "resid_pre"])
def test_in_bfloat16_a_run_patched_with_itself_scores_zero(checkpoint, activation):
    model = HookedVLM.from_pretrained(checkpoint("qwen2_vl"), dtype=torch.bfloat16)
    inputs = model.prepare([TEXT, "What?"], [picture(1), picture(2)], prefill=STEM)
    assert not patch_sweep(
        model, inputs, inputs, activation, where=at.text("red square") | at.last, metric=METRIC
    ).scores.any()


def test_open_edits_are_honoured_and_raw_hooks_refused(model, plain, pair, encodings):
    vector = torch.linspace(-1, 1, 64)
    with model.edited(add(Site("resid_pre", layers=[0, 2]), vector, alpha=[1.0, -2.0])):
        sweep = patch_sweep(model, *pair, "z", where=at.last, layers=[2, 3], metric=METRIC)
    held = [("resid_pre", layer, lambda x: x.add_(-2 * vector)) for layer in (0, 2)]
    base, source = encodings[1]
    close(sweep.scores[1], looped(plain, base, plain.record(source, "z", *held), "z", -1, plain.lead, *held)[2:])
    with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x)]), pytest.raises(ValueError, match="hook_mlp_out"):
        patch_sweep(model, *pair, "z", metric=METRIC)


def test_prompts_of_other_lengths_pair_up_or_raise(model, plain):
    base, source = model.prepare(TEXT, picture(1), prefill=STEM), model.prepare(TEXT * 3, picture(2), prefill=STEM)
    theirs = [x[:, -base.shape[1] :] for x in plain.record(plain.encode([picture(2)], TEXT * 3), "z")]
    close(
        patch_sweep(model, base, source, "z", where=at.last, metric=METRIC).scores[0],
        looped(plain, plain.encode([picture(1)]), theirs, "z", -1, plain.lead),
    )
    with pytest.raises(ValueError, match=f"selects {base.shape[1]} tokens in row 0 of the base but {source.shape[1]}"):
        patch_sweep(model, base, source, "z", metric=METRIC)


def test_positions_and_regions(model, plain, pair, encodings):
    (base, source), ours = encodings[0], (pair[0][0], pair[1][0])
    theirs = plain.record(source, "resid_pre")
    by_position = patch_sweep(model, *ours, "resid_pre", by_position=True, metric=METRIC)
    for column in (0, 9, ours[0].shape[1] - 3):
        close(by_position.scores[0, :, column], looped(plain, base, theirs, "resid_pre", column, plain.lead))
    regions = {
        "corner": at.box(0, 0, 20, 20),
        "rest": at.image() & ~at.box(0, 0, 20, 20),
        "words": at.text("red square"),
    }
    sweep = patch_sweep(model, *pair, "v", where=regions, metric=METRIC)
    assert sweep.axes == {"layer": [0, 1, 2, 3], "head": [0, 1], "region": list(regions)}
    for number, where in enumerate(regions.values()):
        close(
            sweep.scores[0, ..., number],
            looped(plain, base, plain.record(source, "v"), "v", ours[0].select(where)[0], plain.lead),
        )


def test_ablation_to_zero_and_to_a_mean(model, plain, pair, encodings):
    base, length = encodings[0][0], pair[0][0].shape[1]
    close(
        ablation_sweep(model, pair[0], "z", where=at.last, metric=METRIC).scores[0],
        looped(plain, base, [0.0] * 4, "z", -1, plain.lead),
    )
    first, second = (plain.record(source, "z") for _, source in encodings)
    means = [((a[:, -1:] + b[:, -1:]) / 2).expand(1, length, -1, -1) for a, b in zip(first, second, strict=True)]
    close(
        ablation_sweep(model, pair[0], "z", where=at.last, mean=pair[1], metric=METRIC).scores[0],
        looped(plain, base, means, "z", -1, plain.lead),
    )


@pytest.mark.parametrize("family", ["idefics3"])
def test_tower_heads(model, plain, pair, encodings):
    sweep = patch_sweep(model, pair[0][0], pair[1][0], "vision.z", metric=METRIC)
    base, source = encodings[0]
    for layer, head in product(range(3), range(3)):
        projection, seen = plain.hf.model.vision_model.encoder.layers[layer].self_attn.out_proj, []
        with projection.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0])):
            plain.logits(source)
        own = torch.arange(24) // 8 == head
        with projection.register_forward_pre_hook(
            lambda _, args, seen=seen, own=own: torch.where(own, seen[0], args[0])
        ):
            patched = plain.lead(base)
        close(sweep.scores[0, layer, head], patched - plain.lead(base))


@pytest.mark.parametrize(("kind", "receivers"), [("q", [(2, 1), (3, 0)]), ("k", [(3, 1)]), ("v", [(2, 0)])])
def test_path_patching_equals_two_plain_runs(model, plain, pair, encodings, kind, receivers):
    sweep = path_sweep(model, *pair, Site(kind, heads=receivers), metric=METRIC)
    (base, source), every = encodings[1], slice(None)
    ours, theirs = plain.record(base, "z"), plain.record(source, "z")
    for layer, head in product(range(receivers[-1][0]), range(4)):
        frozen = [("z", n, copying(x, every)) for n, x in enumerate(ours)]
        reached = plain.record(base, kind, *frozen, ("z", layer, copying(theirs[layer], (every, head))))
        patched = plain.lead(base, *((kind, n, copying(reached[n], (every, h))) for n, h in receivers))
        close(sweep.scores[1, layer, head], patched - plain.lead(base))
    assert sweep.scores.abs().max() > 1e-3


def test_kl_margin_recovery_and_a_users_function(model, plain, pair, encodings):
    (base, source), red = encodings[1], plain.token("red")
    clean = plain.logits(base)[0, -1].log_softmax(-1)
    gap = plain.lead(source) - plain.lead(base)  # recovery is compared in logits, as a small gap magnifies rounding
    measures = [
        (kl_divergence(), 1, lambda x: (clean.exp() * (clean - x.log_softmax(-1))).sum()),
        (logit_margin("red"), 1, lambda x: x[red] - x[torch.arange(len(x)) != red].max()),
        (recovery(METRIC), gap, lambda x: x[red] - x[plain.token("blue")]),
        (lambda logits: logits[[0, 1], -1, [5, 9]], 1, lambda x: x[9]),
    ]
    for metric, unit, measure in measures:
        sweep = patch_sweep(model, *pair, "attn_out", where=at.last, metric=metric, memory=1)
        score = lambda encoding, *hooks, measure=measure: measure(plain.logits(encoding, *hooks)[0, -1])  # noqa: E731
        close(sweep.scores[1] * unit, looped(plain, base, plain.record(source, "attn_out"), "attn_out", -1, score))


def test_a_whole_answer_of_several_tokens(model, plain, pair):
    text, image, other = ROWS[0]
    base, source = (plain.encode([x], text, STEM + " purple") for x in (image, other))
    last = pair[0][0].shape[1] - 1

    def score(encoding, *hooks):
        logprobs = plain.logits(encoding, *hooks)[0, last:-1].log_softmax(-1)
        return logprobs.gather(1, encoding["input_ids"][0, last + 1 :, None]).sum()

    sweep = patch_sweep(model, *pair, "z", where=at.last, metric=answer_logprob(["purple", "red"]))
    close(sweep.scores[0], looped(plain, base, plain.record(source, "z"), "z", last, score))
    close(sweep.baseline, torch.stack([score(base), model(pair[0])[1, -1].log_softmax(-1)[plain.token("red")]]))
    with pytest.raises(ValueError, match="answer_logprob"):
        patch_sweep(model, *pair, "z", where=at.last, metric=logit_diff("purple", "purple star"))


def test_results_rank_and_tabulate(model, pair):
    sweep = patch_sweep(model, *pair, "z", where=at.last, layers=[1, 3], metric=METRIC)
    table = sweep.frame()
    means = table.groupby(["layer", "head"]).score.mean().sort_values()
    assert sweep.top(3) == list(means.index[::-1][:3]) and sweep.top(1, by="smallest") == [means.index[0]]
    assert table.query("row == 1 and layer == 3 and head == 2").score.item() == sweep.scores[1, 1, 2]
    assert (sweep.interval().low <= sweep.mean).all() and len(repr(sweep)) < 140
    with model.edited(patch(Site("z", heads=[(3, 2)], where=at.last), pair[1])):
        close(evaluate(model, pair[0], METRIC), sweep.baseline + sweep.scores[:, 1, 2])
    with pytest.raises(ValueError, match="heads 0 to 1"), model.edited(ablate(Site("k", heads=[(0, 2)]))):
        model(pair[0])


def test_position_labels_are_indices_that_where_takes(model):
    base, source = (model.prepare([f"A {c} square", f"And then a {c} square"]) for c in ("red", "blue"))
    options = {"metric": logit_diff("red", "blue"), "layers": 0}
    sweep = patch_sweep(
        model, base, source, "resid_pre", where=at.text("square").shift(-1), by_position=True, **options
    )
    alone = patch_sweep(model, base[0], source[0], "resid_pre", where=sweep.axes["position"], **options)
    assert alone.scores.abs() > 1e-3
    close(alone.scores[0], sweep.scores[0, :, 0])


def test_attribution_by_position_leaves_out_the_answers_own_tokens(model):
    base, source = (model.prepare(f"A {c} square", prefill="It is") for c in ("red", "blue"))
    options = {"metric": answer_logprob("a red square"), "by_position": True}
    whole, prompt = (attribution_sweep(model, base, source, "mlp_out", where=w, **options) for w in (at.all, at.prompt))
    close(whole.scores, prompt.scores)


def test_undefined_scores_are_not_ranked(model):
    sweep = Sweep(
        torch.tensor([[1.0, torch.nan]]),
        {"layer": [0, 1]},
        torch.zeros(1),
        "overflowed",
        identity=ModelIdentity.of(model),
    )
    assert "NaN" in repr(sweep)
    with pytest.raises(ValueError, match="1 of the means are NaN"):
        sweep.top(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_variants_take_turns_after_one_unedited_run(checkpoint, monkeypatch, dtype):
    model = HookedVLM.from_pretrained(checkpoint("qwen3_vl"), dtype=dtype)
    base = model.prepare(TEXT + " one two" * 300, picture(0), prefill=STEM)
    sizes = []
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda block, x, *rest: sizes.append(len(x)) or forward(block, x, *rest))
    kept = keep_runs(model, base, base)
    sizes.clear()
    sweep = patch_sweep(model, base, base, "k", where=at.image(), metric=logit_diff("red", "blue"), kept=kept)
    assert not sweep.scores.any()
    assert sizes == [1] * (4 + 2 * (4 + 3 + 2 + 1))  # the unedited run, and two heads from each layer on
