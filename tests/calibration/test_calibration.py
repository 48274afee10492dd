"""A small seeded part of `python -m tests.calibration`. Its limits allow for having only 150 tables."""

import pytest

from tests.calibration import claims
from tests.calibration.measuring import measured
from tests.calibration.tables import Design, Table
from vlmlens._inputs.groups import Groups

TABLES = 150
FEW_PICTURES = Design(10, 6, is_lopsided=False, shares_sources=False)
FEW_SOURCES = Design(100, 1, is_lopsided=True, shares_sources=True)
CASES = [
    (claims.sweep, FEW_PICTURES),
    (claims.sweep, FEW_SOURCES),
    (claims.accuracy, FEW_PICTURES),
    (claims.change, FEW_PICTURES),
    (claims.luck, FEW_PICTURES),
    (claims.circuit, FEW_SOURCES),
    (claims.held_out_gain, FEW_SOURCES._replace(is_lopsided=False)),
    (claims.separation, FEW_SOURCES._replace(shares_sources=False)),
    (claims.probe, FEW_PICTURES),
]


@pytest.mark.slow
@pytest.mark.parametrize(("claim", "design"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_intervals_cover_and_claims_are_rarely_false_and_effects_are_found(claim, design):
    rates = measured(claim, design, TABLES, seed=0)
    assert claim is claims.luck or rates.coverage >= 0.9
    assert rates.false_claims <= claims.CLAIMS[claim].stated_rate + 0.01 and rates.found >= 0.5


@pytest.mark.parametrize("design", [FEW_PICTURES, FEW_SOURCES], ids=["pictures", "sources"])
def test_the_benchmark_catches_rows_that_are_taken_for_independent(design, monkeypatch):
    monkeypatch.setattr(
        Table, "groups_with_sources", property(lambda table: Groups(map(str, range(len(table.picture)))))
    )
    assert measured(claims.sweep, design, 40, seed=0).coverage < 0.8
