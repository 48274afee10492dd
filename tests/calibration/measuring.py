import warnings
from typing import NamedTuple

import numpy as np

from tests.calibration.tables import Table


class Rates(NamedTuple):
    """Of one claim in one design.

    Coverage is the lower of those with and without a signal, and NaN if most tables gave no interval.
    """

    coverage: float
    intervals: int
    false_claims: float
    found: float


def measured(claim, design, tables, seed):
    """Over so many tables with no signal, and as many with a planted one."""
    rng = np.random.default_rng([seed, *design])
    with warnings.catch_warnings(action="ignore"):
        null, planted = ([claim(Table(design, rng), is_planted) for _ in range(tables)] for is_planted in (False, True))
    covers = [[each.covers for each in outcomes if each.covers is not None] for outcomes in (null, planted)]
    coverage = min((np.mean(each) for each in covers if len(each) >= tables / 2), default=np.nan)
    claimed = (float(np.mean([each.is_claimed for each in outcomes])) for outcomes in (null, planted))
    return Rates(float(coverage), sum(map(len, covers)), *claimed)
