"""Whether the cap on runs can keep a fleet current."""

import pytest

from ctxcert_aggregator.rules.capacity import capacity_for
from ctxcert_aggregator.rules.windows import Window
from tests.support.simulator import NOW

DAY_MS = 86_400_000


@pytest.mark.parametrize(("cells", "words"), [(0, ""), (120, ""), (135, "barely keeps"), (165, "cannot keep")])
def test_the_warning_comes_before_the_cap_is_used_up(cells, words):
    warning = capacity_for([DAY_MS] * cells, 10, [], NOW).warning

    assert words in warning
    assert bool(warning) == bool(words)


def test_windows_leave_less_time_and_unmeasured_cells_need_the_usual():
    overlapping = [
        Window(start="22:00", end="02:00", timezone="UTC"),
        Window(start="00:00", end="04:00", timezone="UTC"),
    ]

    assert capacity_for([15 * DAY_MS, 0], 10, overlapping, NOW).runs_needed == pytest.approx(2 * 24 / 6)
