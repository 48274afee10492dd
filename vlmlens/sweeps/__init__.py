"""Many edits of the same rows, sharing the work that none of them changes.

A sweep has three steps, one file each, and `engine.py` takes them in order for each chunk of rows.

1. `plan.py`: say where each edited *variant* of the run first differs from the unedited one.
2. `run.py`: make the unedited run once, as the *trunk*, and run each variant only from where it differs.
3. `score.py`: read the metric from each variant, less the unedited run's.

`patching.py`, `paths.py` and `grids.py` differ only in their plans. `attribution.py` estimates a sweep by gradients.
"""
