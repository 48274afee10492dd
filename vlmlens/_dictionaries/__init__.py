"""Sparse autoencoders, trained by sae-lens on a model's activations.

`shards.py` streams the activations to disk, and `training.py` feeds them to sae-lens. `quality.py` scores the result,
a `TrainedSae`. `features.py` describes its features, and `attribution.py` ties them to a metric.
"""
