"""Reading the residual stream: the logit lens, its fitted relatives, patchscopes and direct logit attribution."""
