import pytest
import torch

import vlmlens as vl
from tests.plain import STEM, TEXT, close, picture
from vlmlens import Site, at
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
