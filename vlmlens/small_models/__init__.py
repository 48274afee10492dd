"""Both papers' studies on small models that are trained from scratch."""

from vlmlens.small_models._study import small_models

__all__ = ["small_models"]
