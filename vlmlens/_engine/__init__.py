"""The engine. Every method is a short function over a `Job`, which is some rows on their way through a model.

`job.py` has the job, with its checks, encoding and chunks. Four things can be done with one.

1. Score edits (`scoring.py`). `plan.py` says where each edited *variant* first differs from the unedited run, and
   `trunk.py` makes the unedited run once and branches the variants off it.
2. Take gradients (`gradients.py`), at one point or integrated along a path, or many from one linearised run
   (`linear_run.py`).
3. Learn an edit (`objective.py` and `training.py`), reusing the unedited run below it (`prefix.py`).
4. Generate under edits (`generation.py`), sharing the prompt among them.
"""
