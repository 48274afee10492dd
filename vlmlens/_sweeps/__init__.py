"""Activation patching, ablation, path patching and attribution patching, of one part at a time."""
