import numpy as np
import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at
from vlmlens._edits.controls import matched_heads
from vlmlens.tasks import Condition, Treatment, controlled

SITE = Site("z", heads=[(1, 0), (2, 3)], where=at.last)


def heads_under(model, trials, treatment):
    inputs = model.prepare([TEXT] * len(trials), picture(0), prefill=STEM)
    values = vl.collect(model, inputs, Site("z", where=at.last))
    with model.edited(controlled(model, SITE, -values, seed=0, trials=trials)[Condition(treatment)]):
        return vl.collect(model, inputs, Site("z", where=at.last)).values[:, :, 0]


@pytest.mark.parametrize("treatment", [Treatment.RANDOM_HEADS, Treatment.RANDOM_DIRECTION])
def test_each_trial_has_its_own_control_whatever_its_chunk(model, treatment):
    together = heads_under(model, range(6), treatment)
    close(torch.cat([heads_under(model, range(2), treatment), heads_under(model, range(2, 6), treatment)]), together)
    assert len(together.flatten(1).round(decimals=2).unique(dim=0)) >= 5


def test_values_of_only_some_layers_are_refused(model):
    values = vl.collect(model, model.prepare(TEXT), SITE)
    with pytest.raises(ValueError, match="every layer"):
        controlled(model, SITE, values, seed=0, trials=[0])


@pytest.mark.parametrize("seed", range(10))
def test_random_heads_are_matched_by_layer(seed):
    chosen = [(2, 0), (2, 1), (5, 3), (7, 0), (7, 1), (7, 2)]
    drawn = matched_heads(chosen, dict.fromkeys(range(9), 4), np.random.default_rng(seed))
    assert len(set(drawn) - set(chosen)) == len(chosen)
    layers = sorted(layer for layer, _ in drawn)
    assert layers[:3] == [2, 2, 5] and (7, 3) in drawn and set(layers[3:]) <= {6, 7, 8}  # layer 7 has one head left


def test_the_control_edits_the_same_layers(model):
    edited = (heads_under(model, range(6), Treatment.RANDOM_HEADS) == 0).all(-1)
    assert edited[:, 1].sum(1).tolist() == [1] * 6 and not edited[:, 1, 0].any() and not edited[:, [0, 3]].any()
