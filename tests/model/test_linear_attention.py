"""Linear attention's state and gates, and what it lacks."""

import pytest
import torch
from transformers import DynamicCache

import vlmlens as vl
from tests.plain import STEM, TEXT, close, copying, picture
from vlmlens import Activations, Site, Sweep, at, plots
from vlmlens._model.decoder.delta_rule import Updates, scanned

LEAD = vl.logit_diff("red", "blue")


@pytest.fixture
def family():
    return "qwen3_5"


def prompts(model, *seeds):
    return [model.prepare(TEXT, picture(seed), prefill=STEM) for seed in seeds]


@pytest.mark.parametrize("length", [1, 7, 64, 150])
@pytest.mark.parametrize("forgetting", [0.05, 300])
def test_many_tokens_at_once_equal_the_rule_spelt_out(length, forgetting):
    torch.manual_seed(length)
    queries, keys = torch.nn.functional.normalize(torch.randn(2, 1, 1, length, 5), dim=-1)
    values, gates, decays = torch.randn(1, 1, length, 3), torch.rand(1, 1, length, 1), torch.rand(1, 1, length, 1)
    updates = Updates(keys, values, gates, -forgetting * decays**8)
    first = torch.randn(1, 1, 5, 3)
    state, expected = first[0, 0].double(), []
    for q, k, v, gate, log_decay in zip(*(x[0, 0].double() for x in (queries, *updates)), strict=True):
        state = log_decay.exp() * state
        state = state + torch.outer(k, gate * (v - k @ state))
        expected.append(q @ state)
    outputs, last = scanned(first, queries, updates)
    close(outputs[0, 0], torch.stack(expected), 1e-5)
    close(last[0, 0], state, 1e-5)


def through_a_cache(plain, ids, edit):
    """transformers token by token. `edit` may change layer 0's state after each. Gives the logits and those states."""
    cache = DynamicCache(config=plain.hf.config)
    logits, states = [], []
    for column in range(ids.shape[1]):
        logits.append(plain.hf(input_ids=ids[:, column, None], past_key_values=cache, use_cache=True).logits[0, -1])
        state = cache.get_recurrent_state(0, state_idx=0)
        edit(column, state[0])
        states.append(state[0].flatten(1).clone())
    return torch.stack(logits), torch.stack(states)


def test_an_edited_state_is_carried_on_as_in_transformers_cache(model, plain):
    inputs = model.prepare([TEXT, TEXT * 3], prefill=STEM)
    vector = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
    _, expected = through_a_cache(
        plain, inputs[0].tokens, lambda column, state: column in (3, 4, 9) and state[2].add_(vector)
    )
    site = Site("state", heads=[(0, 2)], where=[3, 4, 9])
    edit = vl.add(site, vector.flatten())
    with model.edited(edit):
        close(vl.collect(model, inputs, Site("state", layers=0)).values[0, 0, : len(expected)], expected)
        score = vl.evaluate(model, inputs, LEAD)
        texts = model.generate(inputs, max_new_tokens=4)
        assert model.generate(inputs, max_new_tokens=4, use_cache=False) == texts
        close(vl.ablation_sweep(model, inputs, "z", where=at.last, metric=LEAD).baseline, score)
    grid = vl.edit_grid(model, inputs, {"edit": edit}, metric=LEAD)
    close(grid.baseline + grid.scores[:, 0], score)
    assert grid.scores.abs().min() > 1e-3
    assert vl.generate_grid(model, inputs, {"edit": edit}, max_new_tokens=4)["edit"] == texts


def test_a_state_is_patched_alike_by_a_hook_an_edit_and_a_sweep(model):
    base, source = prompts(model, 0, 1)
    name = "blocks.2.attn.hook_state"
    theirs = model.run_with_cache(source, names_filter=name)[1][name]

    def hook(state, hook):
        state[:, :, 4][hook.select(at.image())] = theirs[:, :, 4][hook.select(at.image())]

    with model.hooks([(name, hook)]):
        hooked = vl.evaluate(model, base, LEAD)
    with model.edited(vl.patch(Site("state", heads=[(2, 4)], where=at.image()), source)):
        close(vl.evaluate(model, base, LEAD), hooked)
    sweep = vl.patch_sweep(model, base, source, "state", where=at.image(), metric=LEAD)
    close(sweep.scores[:, 2, 4] + sweep.baseline, hooked)
    assert sweep.scores[0, 2, 4].abs() > 1e-3


def test_the_gates_equal_hooks_on_their_projections(model, plain):
    (inputs,) = prompts(model, 0)
    mixer = plain.mixer(2)
    for name, projection, closed in (
        ("write_gate", mixer.in_proj_b, -1e4),
        ("log_decay", mixer.in_proj_a, -1e4),
        ("gate", mixer.in_proj_z, 0),
    ):
        with projection.register_forward_hook(
            lambda _, args, x, closed=closed: x.unflatten(2, (6, -1)).index_fill(2, torch.tensor(1), closed).flatten(2)
        ):
            expected = plain.logits(plain.encode([picture(0)]))
        with model.edited(vl.ablate(Site(name, heads=[(2, 1)]))):
            close(model(inputs), expected)
        assert (expected - model(inputs)).abs().max() > 1e-2


@pytest.mark.parametrize("activation", ["z", "k"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma4_unified"])
def test_a_sweep_marks_what_a_layer_lacks_as_absent(model, plain, activation, tmp_path):
    base, source = prompts(model, 0, 1)
    sweep = vl.patch_sweep(model, base, source, activation, where=at.prompt[-9:], metric=LEAD)
    encoding = plain.encode([picture(0)])
    expected = torch.full_like(sweep.mean, torch.nan)
    for layer, theirs in enumerate(plain.record(plain.encode([picture(1)]), activation)):
        for head in range(0 if theirs is None else theirs.shape[2]):
            hook = activation, layer, copying(theirs, (slice(-9, None), head))
            expected[layer, head] = plain.lead(encoding, hook) - plain.lead(encoding)
    torch.testing.assert_close(sweep.mean, expected, atol=1e-4, rtol=0, equal_nan=True)
    if not expected.isnan().any():
        assert sweep.absent is None
        return
    sweep.save(tmp_path / "sweep")
    assert Sweep.load(tmp_path / "sweep").absent.equal(expected.isnan())
    assert sweep.top(1) == [divmod(int(expected.nan_to_num(-9).argmax()), expected.shape[1])]
    assert len(sweep.frame()) == (~expected.isnan()).sum() and "absent" in repr(sweep)
    assert sweep.interval().mean.isnan().equal(expected.isnan()) and plots.sweep_map(sweep).data
    estimate = vl.attribution_sweep(model, base, source, activation, where=at.prompt[-9:], metric=LEAD, rescore=99)
    assert estimate.mean.isnan().equal(expected.isnan())
    close(estimate.exact.mean, torch.stack([expected[cell] for cell in estimate.exact.axes["edit"]]))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_layers_of_different_shapes_are_collected_saved_and_patched(model, plain, tmp_path):
    base, source = prompts(model, 0, 1)
    vl.collect(model, source, Site("z", where=at.last)).save(tmp_path / "z")
    found = Activations.load(tmp_path / "z")
    theirs = plain.record(plain.encode([picture(1)]), "z")
    for layer in range(4):
        close(found.in_layer(layer)[0, 0], theirs[layer][0, -1])
        close(found.randomized().in_layer(layer).norm(dim=-1), found.in_layer(layer).norm(dim=-1))
    expected = plain.lead(plain.encode([picture(0)]), *(("z", layer, copying(theirs[layer], -1)) for layer in range(4)))
    with model.edited(vl.patch(Site("z", where=at.last), found.mean())):
        close(vl.evaluate(model, base, LEAD)[0], expected)


def test_what_it_lacks_is_refused_by_name(model):
    (inputs,) = prompts(model, 0)
    with pytest.raises(KeyError, match=r"hook_pattern.*only layers \[1, 3\]"):
        model.run_with_cache(inputs, names_filter="blocks.0.attn.hook_pattern")
    with pytest.raises(ValueError, match=r"Layer 2 of this model has no 'k'; only layers \[1, 3\]"):
        vl.patch_sweep(model, inputs, inputs, "k", layers=2, metric=LEAD)
    with pytest.raises(ValueError, match="heads 0 to 3 here, so no head 5"):
        vl.collect(model, inputs, Site("z", heads=[(0, 5), (1, 5)]))
    with (
        pytest.raises(ValueError, match="linear attention, which has no pattern"),
        model.edited(vl.knock_out(at.last, at.image())),
    ):
        model(inputs)
    with pytest.raises(ValueError, match="would mislead"):
        vl.attribution_sweep(model, inputs, inputs, "state", metric=LEAD)
