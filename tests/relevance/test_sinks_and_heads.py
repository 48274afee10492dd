"""Planted sinks and a planted localising head."""

from dataclasses import dataclass

import pytest
import torch

import vlmlens as vl
from tests.checkpoints import EVERY_PART
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at, plots
from vlmlens._model.decoder.cuts import Transfer

METRIC = vl.logit_diff("red", "blue")
PLANTED = at.image()[2]


def planting(model, dimension=17):
    return vl.add(Site("resid_pre", layers=2, where=PLANTED), torch.eye(model.cfg.d_model)[dimension], alpha=2000)


@pytest.fixture
def inputs(model):
    return model.prepare([TEXT, "red"], [picture(0), picture(1, (50, 90))], prefill=STEM)


@pytest.mark.parametrize("family", EVERY_PART)
def test_a_planted_sink_is_found_and_nothing_else(model, inputs):
    assert not vl.find_sinks(model, inputs).mask.any()
    with model.edited(planting(model)):
        sinks = vl.find_sinks(model, inputs)
    assert sinks.dimensions == [17] and sinks.by_layer[:, 2].equal(inputs.select(PLANTED))
    assert sinks.mask.equal(inputs.select(PLANTED)) and not sinks.by_layer[:, :2].any()


def test_a_dimension_that_is_large_in_every_token_makes_no_sink(model, inputs):
    with model.edited(vl.add(Site("resid_pre", layers=2), torch.eye(64)[5], alpha=2000)):
        sinks = vl.find_sinks(model, inputs)
    assert sinks.dimensions == [5] and not sinks.mask.any()


@pytest.mark.parametrize("family", ["qwen2_vl", "paligemma2"])
@pytest.mark.parametrize("portion", [0.4, 1])
def test_redistribution_is_the_same_as_a_hook_on_the_pattern(model, inputs, portion):
    def by_hand(pattern, hook):
        keys = hook.cursor.inputs.select(PLANTED)[:, None, None, : pattern.shape[-1]]
        others = (hook.cursor.inputs.image_index >= 0)[:, None, None, : pattern.shape[-1]] & ~keys
        freed = portion * (pattern * keys).sum(-1, True)
        moved = pattern - portion * pattern * keys + freed * (pattern * others / (pattern * others).sum(-1, True))
        return torch.where(hook.select(at.last | at.generated)[:, None, :, None], moved.nan_to_num(), pattern)

    with model.edited(planting(model)):
        edit = vl.find_sinks(model, inputs).redistribute(portion=portion, layers=3)
        metric = vl.answer_logprob("purple")
        before = vl.evaluate(model, inputs, metric)
        with model.hooks([("blocks.3.attn.hook_pattern", by_hand)]):
            expected = vl.evaluate(model, inputs, metric)
            texts = model.generate(inputs, max_new_tokens=4)
        assert (expected - before).abs().min() > 1e-4
        close(vl.edit_grid(model, inputs, {0: edit}, metric=metric, memory=1).scores[:, 0], expected - before, 2e-5)
        assert vl.generate_grid(model, inputs, {0: edit}, max_new_tokens=4)[0] == texts
        with model.edited(edit):
            pattern = model.run_with_cache(inputs, pos_slice=at.last)[1]["pattern", 3]
    close(pattern.sum(-1), torch.ones(pattern.shape[:-1]))


def test_sinks_are_marked_and_belong_to_their_inputs(model, inputs):
    with model.edited(planting(model)):
        sinks = vl.find_sinks(model, inputs)
    crosses = plots.saliency_overlay(vl.saliency(model, inputs, metric=METRIC), row=1, sinks=sinks).data[-1]
    x0, y0, x1, y1 = inputs.boxes[inputs.select(PLANTED)][1].tolist()
    assert [*crosses.x, *crosses.y] == pytest.approx([(x0 + x1) / 2, (y0 + y1) / 2])
    with pytest.raises(ValueError, match="other inputs"):
        vl.edit_grid(model, inputs[[1, 0]], {0: sinks.redistribute()}, metric=METRIC)
    with pytest.raises(ValueError, match="no sinks"):
        vl.find_sinks(model, inputs).redistribute()


@dataclass(frozen=True)
class Gaze:
    """An edit under which one head gives all of some queries' attention to some keys."""

    head: tuple
    queries: vl.Selector
    keys: vl.Selector

    @property
    def sites(self):
        return [Site("z", heads=[self.head], where=self.queries)]

    def _fetched(self, model, memory):
        return self

    def _compile(self, model, inputs):
        keys = inputs.select(self.keys)
        heads = torch.arange(model.cfg.n_heads) == self.head[1]
        yield Transfer(self.head[0], inputs.select(self.queries), ~keys, heads, receivers=keys, portion=1)


def test_a_planted_head_is_found_and_a_head_with_a_fixed_habit_is_not(model):
    inputs = model.prepare([TEXT] * 6, [picture(n, (96, 96)) for n in range(6)], prefill=STEM)
    phrase = at.text("red square")
    objects = at.each([at.box(5 + 12 * n, 40, 15 + 12 * n, 50) for n in range(6)])
    gazes = Gaze((2, 1), phrase, objects), Gaze((1, 3), ~at.image(), at.image()[0])
    with model.edited(vl.Edit(gazes)):
        found = vl.localising_heads(model, inputs, where=phrase)
        planted, other = (vl.localise(model, inputs, where=phrase, heads=[head]).scores for head in [(2, 1), (3, 0)])
    assert found.top(1) == [(2, 1)] and found.frequency[2, 1] == 1 and found.frequency[1, 3] == 0
    inside = inputs.select(objects)
    assert inside.gather(1, planted.argmax(1, True)).all() and not inside.gather(1, other.argmax(1, True)).all()


@pytest.mark.parametrize("family", EVERY_PART)
def test_every_kind_of_model_ranks_heads_with_a_pattern_or_says_why_not(model, inputs):
    if model.adapter.placeless:
        with pytest.raises(ValueError, match="No head can localise"):
            vl.localising_heads(model, inputs, where=at.text("square"))
    else:
        ((layer, _),) = vl.localising_heads(model, inputs, where=at.text("square")).top(1)
        assert not model.blocks[layer].is_linear
