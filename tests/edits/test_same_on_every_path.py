"""Cases that the random draws of `tests/properties` do not reach."""

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import vlmlens as vl
from tests.checkpoints import FAMILIES
from tests.plain import STEM, TEXT, close, picture
from vlmlens import HookedVLM, Site, at

METRIC = vl.answer_logprob(["purple", "red", "a blue star"])


@pytest.fixture
def batch(model):
    return model.prepare([TEXT, "red", "what is the color"], [picture(n) for n in range(3)], prefill=STEM)


def check_chunks_never_show(model, batch, edit):
    with model.edited(edit):
        expected = vl.evaluate(model, batch, METRIC)
        texts = model.generate(batch, max_new_tokens=3)
        close(vl.evaluate(model, batch, METRIC, memory=1), expected)
    for memory in (None, 1):
        grid = vl.edit_grid(model, batch, {"edit": edit}, metric=METRIC, memory=memory)
        close(grid.baseline + grid.scores[:, 0], expected)
        assert grid.scores.abs().max() > 1e-3
        assert vl.generate_grid(model, batch, {"edit": edit}, max_new_tokens=3, memory=memory)["edit"] == texts
    return expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(-2, keepdim=True),
        lambda x: x.roll(1, -3),
        lambda x: x / x.abs().max(),
        lambda x: x - x.mean(-2, keepdim=True) + 1e-4 * torch.randn_like(x),
        lambda x: torch.where(x.abs() > 50, x.mean(-2, keepdim=True), x),
    ],
)
def test_a_function_that_mixes_tokens_or_rows_is_refused_everywhere(model, batch, function):
    site = Site("resid_pre", layers=1, where=at.last)
    edit = vl.add(site, torch.full((64,), 100.0)) + vl.transform(site, function)
    with pytest.raises(ValueError, match="mixes tokens or rows"):
        vl.edit_grid(model, batch, {"edit": edit}, metric=METRIC)
    with pytest.raises(ValueError, match="mixes tokens or rows"), model.edited(edit):
        model(batch)


def test_a_whole_cached_tensor_is_a_patch(model, batch):
    source = model.prepare([TEXT, "red", "what is the color"], picture(5), prefill=STEM)
    site = Site("resid_pre", layers=2, where=at.image() | at.last)
    from_tensor = check_chunks_never_show(model, batch, vl.patch(site, model.run_with_cache(source)[1]["resid_pre", 2]))
    close(from_tensor, check_chunks_never_show(model, batch, vl.patch(site, source)))


def test_one_source_row_under_a_selector_for_each_row(model, batch):
    source = model.prepare(TEXT, picture(5), prefill=STEM)
    site = Site("resid_pre", layers=2, where=at.each([at.last, at.text("red square"), at.image()]))
    one = check_chunks_never_show(model, batch, vl.patch(site, source))
    close(one, check_chunks_never_show(model, batch, vl.patch(site, source[[0, 0, 0]])))


def test_resampling_draws_by_row(model, batch):
    pool = model.prepare([TEXT] * 4, [picture(n) for n in range(5, 9)], prefill=STEM)
    check_chunks_never_show(model, batch, vl.resample(Site("z", layers=2, where=at.last), pool, seed=1))


def test_a_hook_on_an_saes_features_is_as_edit_features(model, batch):
    torch.manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=64, d_sae=96)).requires_grad_(False)
    site = Site("resid_post", layers=1)
    with model.edited(vl.splice_sae(site, sae, edit_features=lambda codes: 2 * codes, keep_error=True)):
        expected = model(batch)[:, -1]
    assert (expected - model(batch)[:, -1]).abs().max() > 0.01
    sae.add_hook("hook_sae_acts_post", lambda codes, hook: 2 * codes)
    with model.edited(vl.splice_sae(site, sae, keep_error=True)):
        close(model(batch)[:, -1], expected)


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_a_sliced_decomposition_holds_deepstack(model, batch):
    _, cache = model.run_with_cache(batch, pos_slice=at.image())
    close(cache.decompose_resid().sum(0), cache["resid_post", -1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_watching_changes_no_bit(checkpoint, family, dtype):
    model = HookedVLM.from_pretrained(checkpoint(family), dtype=dtype)
    inputs = model.prepare([TEXT, "red"], [picture(0), picture(1, (40, 40))], prefill=STEM)
    logits = model(inputs)
    assert torch.equal(model.run_with_cache(inputs)[0], logits)
    assert torch.equal(model.run_with_cache(inputs, pos_slice=at.last, backward=lambda x: x[:, -1, 5])[0], logits)
    assert torch.equal(model.run_with_hooks(inputs, fwd_hooks=[(lambda name: True, lambda x, hook: None)]), logits)
    assert model.generate_with_cache(inputs, max_new_tokens=4)[0] == model.generate(inputs, max_new_tokens=4)


def test_a_row_that_stops_early_has_only_its_own_generated_tokens(model, batch):
    options = {"names_filter": "blocks.1.hook_resid_pre", "max_new_tokens": 6, "stop": " red"}
    red = 1e3 * model.tokens_to_residual_directions(" red")
    stop_row_1 = vl.add(Site("resid_post", layers=-1, where=at.generated[1]), red, alpha=[0, 1, 0])
    with model.edited(stop_row_1):
        _, together = model.generate_with_cache(batch, **options)
    counts = []
    for row in range(3):
        with model.edited(stop_row_1):
            _, alone = model.generate_with_cache(batch._chunk([row]), **options)
        assert together.inputs.rows[row].ids.equal(alone.inputs.rows[0].ids)
        counts.append(alone.inputs.shape[1] - batch[row].shape[1])
        close(together["resid_pre", 1][row, -alone.inputs.shape[1] :], alone["resid_pre", 1][0])
    assert counts == [5, 2, 5] == together.inputs.select(at.generated).sum(1).tolist()


def test_noise_is_allowed_on_generated_tokens_and_leaves_the_seed_alone(model, batch):
    edit = vl.transform(Site("resid_pre", layers=1), lambda x: x + torch.randn_like(x))
    texts = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        texts.append(vl.generate_grid(model, batch, {"noise": edit}, max_new_tokens=3))
    assert texts[0] == texts[1] != texts[2]


def test_a_function_whose_values_change_is_examined_again(model, batch):
    scales = torch.ones(3, 1, 1)
    edit = vl.transform(Site("resid_pre", layers=1, where=at.last), lambda x: x.tanh() * scales)
    check_chunks_never_show(model, batch, edit)
    scales[1] = -1
    check_chunks_never_show(model, batch, edit)


def test_a_sum_of_activations_does_not_depend_on_its_order(model, batch):
    site = Site("resid_pre", layers=1, where=at.last)
    values = vl.collect(model, batch, site)
    edits = {"mean first": values.mean() + values, "mean last": values + values.mean()}
    grid = vl.edit_grid(model, batch, {name: vl.ablate(site, mean=x) for name, x in edits.items()}, metric=METRIC)
    close(grid.scores[:, 0], grid.scores[:, 1])
