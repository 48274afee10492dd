"""Keeps the released import path `vlmlens.interventions.lens` working. Nothing new belongs here."""
