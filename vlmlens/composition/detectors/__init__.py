"""Tests for a mechanism. They take plain tensors, so they serve synthetic data and any hook's activations."""

from vlmlens.composition.detectors._dictionaries import Dictionary, learn_dictionary, recovered
from vlmlens.composition.detectors._echoes import Echoes, find_echoes
from vlmlens.composition.detectors._factors import outer_factors, shared_factors
from vlmlens.composition.detectors._regression import design, held_out_r2, noise_ceiling, slot_similarity
from vlmlens.composition.detectors._subspaces import agreement_map, match_rate, structural_probe, written_subspace

__all__ = [
    "Dictionary",
    "Echoes",
    "agreement_map",
    "design",
    "find_echoes",
    "held_out_r2",
    "learn_dictionary",
    "match_rate",
    "noise_ceiling",
    "outer_factors",
    "recovered",
    "shared_factors",
    "slot_similarity",
    "structural_probe",
    "written_subspace",
]
