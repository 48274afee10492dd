"""A released import path for names that live in `vlmlens.readout`."""

from vlmlens.readout.direct_effects import DirectEffects, logit_attribution
from vlmlens.readout.lens import Lens, logit_lens

__all__ = ["DirectEffects", "Lens", "logit_attribution", "logit_lens"]
