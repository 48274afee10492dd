"""A table reaches every method, and every result fits the next."""

import errno
import os
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import vlmlens as vl
from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, close, copying, picture
from tests.studies.taught import PLANTED_HEAD, taught, write_table
from vlmlens import Circuit, HookedVLM, Pairs, Site, Task, ablate, at, binding, pair_rows, patch_sweep, score_task
from vlmlens.circuits import Region, faithfulness, rank_units, trace_flow


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return Task.of(write_table(tmp_path_factory.mktemp("table")))


@pytest.fixture(scope="module")
def planted(checkpoint, task, tmp_path_factory):
    return HookedVLM.from_pretrained(taught(checkpoint("qwen2_vl"), task, tmp_path_factory.mktemp("m"), planted=True))


@pytest.fixture(scope="module")
def pairing(planted, task):
    return pair_rows(score_task(planted, task))


def some_pairs(model):
    base, source = (model.prepare([TEXT] * 2, [picture(seed), picture(seed + 1)], prefill=STEM) for seed in (0, 2))
    return Pairs.of(base, source, "red", "blue")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_table_goes_through_every_step(checkpoint, family, task, tmp_path):
    model = HookedVLM.from_pretrained(taught(checkpoint(family), task, tmp_path / "model")).without_splitting()
    inputs = model.prepare(task[:4])
    assert len(set(inputs.groups)) == 4
    assert vl.saliency(model, inputs, metric=vl.answer_logprob(task[:4].answers)).scores.shape == inputs.shape

    control = at.random(like=at.object, among=at.image(), seed=0)
    edits = {"object": ablate(Site("embed", where=at.object)), "random": ablate(Site("embed", where=control))}
    if family == "idefics2":
        with pytest.raises(vl.SelectionError, match=r"at\.object.*perceiver"):
            score_task(model, task, edits=edits)
    else:
        frame = score_task(model, task, edits=edits).frame()
        assert frame["edit"].value_counts().to_dict() == dict.fromkeys(["none", "object", "random"], len(task))

    pairs = pair_rows(score_task(model, task))
    sweep = patch_sweep(model, pairs.ranking, "z", where=at.last)
    mine, theirs = sweep.circuit(5), Circuit.of(model, heads=sweep.top(2))
    assert (mine & theirs).units == sweep.top(2)
    assert (mine & theirs).score(model, pairs.held_out).counts == [2]
    assert len(score_task(model, task, edits={"off": ablate(mine)}).frame()) == 2 * len(task)
    assert not (sweep - sweep).interval().mean.nan_to_num().any()


def test_accuracy_under_an_edit_is_that_of_generating_under_it(planted, task):
    edits = {"planted": ablate(Circuit.of(planted, heads=[PLANTED_HEAD])), "other": ablate(Site("z", heads=[(1, 0)]))}
    score = score_task(planted, task, edits=edits)
    assert score.change("planted").high < -0.3 and score.change("other").mean == 0
    with planted.edited(edits["planted"]):
        assert score_task(planted, task).frame()["reply"].tolist() == list(
            score.frame().query("edit == 'planted'").reply
        )
        written = planted.generate(planted.without_splitting().prepare(task), max_new_tokens=2)
    assert all(map(str.startswith, score.frame().query("edit == 'planted'").reply, written))


def test_every_method_finds_the_planted_head_with_the_largest_score(planted, task, pairing):
    pairs = pairing.ranking
    sweeps = [
        patch_sweep(planted, pairs, "z"),
        patch_sweep(planted, pairs, Site("z", layers=[0, 1], where=at.last)),
        patch_sweep(planted, pairs, "z", metric=vl.logit_diff(pairs.rivals, pairs.answers)),
        patch_sweep(planted, pairs.base, pairs.source, "z", metric=pairs.metric),
        vl.attribution_sweep(planted, pairs, "z", steps=4),
        vl.ablation_sweep(planted, pairs, "z"),
        vl.logit_attribution(planted, pairs),
    ]
    assert [sweep.top(1) for sweep in sweeps] == [[PLANTED_HEAD]] * len(sweeps)
    assert sweeps[0].mean[PLANTED_HEAD] > 0 and rank_units(planted, task)["heads"].top(1).units == [PLANTED_HEAD]
    curve = faithfulness(planted, sweeps[0], pairing, shares=[1 / 16])
    assert curve.circuit.mean > 0.9 and vl.plots.head_map(sweeps[0].circuit()).data
    assert trace_flow(planted, task).patching[Region.LAST_TOKEN].mean[-1] > 0


def test_circuits_combine_as_sets(model):
    first, second = (Circuit.of(model, heads=heads) for heads in ([(2, 1), (0, 3)], ["L0H3", "L1H1"]))
    assert [each.units for each in (first & second, first | second, first - second)] == [
        [(0, 3)],
        [(2, 1), (0, 3), (1, 1)],
        [(2, 1)],
    ]
    with pytest.raises(ValueError, match="kind of unit"):
        first & Circuit.of(model, neurons=[(0, 1)])


def test_neurons_are_patched_and_swept_as_in_transformers(model, plain):
    pairs = some_pairs(model)[0]
    base, source = plain.encode([picture(0)]), plain.encode([picture(2)])
    theirs = plain.record(source, "mlp_post")
    hooks = [("mlp_post", layer, copying(theirs[layer], (slice(None), unit))) for layer, unit in [(1, 5), (2, 7)]]
    with model.edited(vl.patch(Circuit.of(model, neurons=[(1, 5), (2, 7)]), pairs)):
        close(vl.evaluate(model, pairs)[0], plain.lead(base, *hooks))
    sweep = patch_sweep(model, pairs, Site("mlp_post", neurons=[(1, 5), (2, 7)]))
    close(sweep.frame()["score"].tolist()[1] * torch.ones(()), plain.lead(base) - plain.lead(base, hooks[1]))


def test_a_region_selects_its_tokens_and_a_control_as_many_others(model, task):
    inputs = model.prepare(task[2:5])
    words = [token for token, chosen in zip(inputs.str_tokens(0), inputs.select(at.question)[0], strict=True) if chosen]
    assert "".join(words).strip() == task.examples[2].question
    assert inputs.select(at.object).equal(inputs.select(at.box(4, 4, 20, 20)))
    assert (inputs.select(at.question) <= inputs.select(Region.QUESTION)).all()

    control = at.random(like=at.object, among=at.image(), seed=1)
    drawn, own = inputs.select(control), inputs.select(at.object)
    assert drawn.sum(1).equal(own.sum(1)) and not (drawn & (own | ~inputs.select(at.image()))).any()
    assert inputs[2].select(control)[0].equal(drawn[2])


def test_a_pair_ends_on_the_token_that_predicts_its_answer(model):
    base, source = (model.prepare(TEXT, picture(seed), prefill="In this") for seed in (0, 1))
    pairs = Pairs.of(base, source, "image there is a red", "image there is a blue")
    assert pairs.base.tokens.equal(model.prepare(TEXT, picture(0), prefill="In this image there is a").tokens)
    close(vl.logit_lens(model, pairs).probabilities[0, -1, 0, 0], model(pairs.base)[0, -1].softmax(-1).max())


def test_a_sweep_and_a_ranking_line_up_unequal_pairs_alike(model):
    base, source = model.prepare(TEXT, picture(0), prefill=STEM), model.prepare("red", picture(1), prefill=STEM)
    pairs = Pairs.of(base, source, "red", "blue")
    with model.edited(Circuit.of(model, heads=[(1, 2)]).remove(pairs)):
        patched = vl.evaluate(model, pairs)
    close(patch_sweep(model, pairs, "z").scores[:, 1, 2], vl.evaluate(model, pairs) - patched)


def test_units_are_ranked_under_an_open_edit(model):
    pairs = some_pairs(model)
    with model.edited(ablate(Site("z", heads=[(1, 2)]))):
        ranked = rank_units(model, pairs, steps=1)["heads"].frame().set_index("unit")
        swept = patch_sweep(model, pairs, "z", where=at.last).mean
    assert abs(ranked["score"]["L1H2"]) < 1e-6
    close(swept[2, 1], ranked["last token"]["L2H1"])


def test_gradients_fit_in_any_memory(model):
    pairs = some_pairs(model)
    close(*(vl.attribution_sweep(model, pairs, "z", steps=2, memory=memory).scores for memory in (None, 1)))
    close(*(rank_units(model, pairs, steps=2, memory=memory)["edges"].scores for memory in (None, 1)))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "gemma4"])
def test_the_whole_picture_before_the_first_layer_carries_the_whole_gap(model):
    pairs = some_pairs(model)
    gap = vl.evaluate(model, pairs) - vl.evaluate(model, pairs.source, pairs.metric)
    close(trace_flow(model, pairs).patching[Region.WHOLE_PICTURE].mean[0], gap.mean())


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_saliency_sees_a_picture_that_only_linear_attention_reads(model):
    inputs = model.prepare(TEXT, picture(0), prefill=STEM)
    full = [layer for layer, block in enumerate(model.blocks) if not block.is_linear]
    with model.edited(ablate(Site("attn_out", layers=full))):
        found = vl.saliency(model, inputs, metric=vl.logit_diff("red", "blue"))
    assert found.scores[inputs.select(at.image())].abs().max() > 1e-3


@pytest.mark.parametrize("family", ["paligemma"])
def test_kept_runs_are_not_reused_across_another_prefix(model):
    pairs = some_pairs(model)
    kept = vl.keep_runs(model, pairs)
    rows = [replace(row, attention_groups=torch.zeros_like(row.ids)) for row in pairs.base.rows]
    with pytest.raises(ValueError, match="other base or source rows"):
        patch_sweep(model, replace(pairs, base=vl.Inputs.of(rows)), "z", where=at.last, kept=kept)


def test_what_was_learned_stays_with_its_decoder_and_its_hook(model, checkpoint):
    rows = some_pairs(model).base
    lens = vl.learn_tuned_lens(model, rows, layers=1, steps=1, held_out=0)
    redrawn = HookedVLM.from_pretrained(checkpoint("qwen2_vl"))
    for block in redrawn.blocks:
        block.attn.W_O.normal_()
    with pytest.raises(ValueError, match="carried_to"):
        vl.logit_lens(redrawn, rows, layers=1, through=lens)
    assert vl.logit_lens(redrawn, rows, layers=1, through=lens.carried_to(redrawn)).layers == (1,)

    sae = vl.train_sae(model, Site("resid_post", layers=1), rows, held_out=[1], n_features=8, k=2, steps=1).sae
    with pytest.raises(ValueError, match="carry_over"), model.edited(vl.splice_sae(Site("resid_post", layers=2), sae)):
        model(rows)


def test_an_interval_prints_its_numbers_with_their_labels(model):
    grid = vl.edit_grid(model, some_pairs(model), {"off": ablate(Site("z", layers=1)), "nothing": vl.Edit()})
    assert f"off: {grid.mean[0]:.2f} [" in str(grid.interval()) and "nothing: 0.00" in str(grid.interval())


def test_encoded_photographs_hold_no_pixels(model, tmp_path):
    picture(0, (1600, 1200)).save(tmp_path / "large.png")
    (held,) = model.encode(model.prepare(TEXT, tmp_path / "large.png")).pictures
    assert held.pixels is None and held.original.decoded is None
    assert held.image.tobytes() == Image.open(tmp_path / "large.png").tobytes()


def test_no_file_holds_the_folder_of_a_checkpoint(checkpoint, tmp_path):
    model = HookedVLM.from_pretrained(shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "client" / "tuned"))
    assert binding.circuit(model, trials=2, out=tmp_path / "out").model == "tuned"
    patch_sweep(model, some_pairs(model), "z").save(tmp_path / "out" / "sweep")
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [path for path in files if b"client/tuned" in path.read_bytes()]


def test_a_full_disk_under_the_feature_store_is_only_a_warning(model, tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    inputs = model.prepare(TEXT, picture(0))
    store = vl.FeatureStore(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.warns(UserWarning, match="No space left"):
        close(model(model.encode(inputs, store=store)), model(inputs))
