"""The results that several methods share: a `Sweep` of scores, and a `Circuit` with its `Faithfulness`."""
