"""The overview's filters and pages."""

import pytest


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("show=stale", "hostile stale"),
        ("show=expiring", "expiring"),
        ("show=downgraded", "downgraded"),
        ("show=outlier", "downgraded"),
        ("show=running", "running"),
        ("show=queued", "expired expiring hostile provisional stale"),
        ("show=flagged", "hostile silent"),
        ("node=EXPIR", "expired expiring"),
        ("node=h*s", "hopeless"),
        ("model=giant", "hopeless"),
        ("label=rack=a", "healthy"),
        ("label=note&model=&show=", "hostile"),
        ("profile=interactive", ""),
        ("per_page=3&page=4", "stale"),
    ],
)
def test_filters(troubled, query, names):
    assert list(troubled.cells(f"?{query}")) == names.split()
