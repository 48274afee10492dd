"""Directions that are learned: steering vectors, and subspaces by distributed alignment search (DAS)."""
