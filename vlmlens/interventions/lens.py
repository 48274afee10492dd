"""A released import path for the names in `vlmlens.readout.lens`."""

from vlmlens.readout.lens import DirectEffects, Lens, logit_attribution, logit_lens

__all__ = ["DirectEffects", "Lens", "logit_attribution", "logit_lens"]
