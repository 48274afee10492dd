"""Named, editable hook points and exact patching sweeps for vision-language models."""

import lazy_loader

# The names in __init__.pyi load on first use, since torch and transformers take seconds that `--help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
