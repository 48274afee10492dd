"""RSA, PCA, probes and intervals. Tensors in, tensors out."""

from vlmlens.analysis._intervals import Interval, bootstrap, difference, paired_change, proportion, share, student
from vlmlens.analysis._probes import Components, Probe, pca, probe
from vlmlens.analysis._similarity import cosine_rsm, distance_rsm, match_rsm, rsa, rsa_interval

__all__ = [
    "Components",
    "Interval",
    "Probe",
    "bootstrap",
    "cosine_rsm",
    "difference",
    "distance_rsm",
    "match_rsm",
    "paired_change",
    "pca",
    "probe",
    "proportion",
    "rsa",
    "rsa_interval",
    "share",
    "student",
]
