"""Whether the fleet's cap on runs lets it renew every certificate in time."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from ctxcert.answers.lifecycle import LIFETIME
from ctxcert_aggregator.rules.windows import Window, open_share

_RENEWAL_PERIOD = LIFETIME / 2
# The rest of the cap is for upgrades, retries and the runs that make way for users. deploy/alerts.yml has it too.
_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Capacity:
    runs_needed: float  # at once, on average, whenever a maintenance window is open
    max_runs: int

    @property
    def warning(self) -> str:
        """A sentence if the cap is too low, or else an empty string."""
        if self.runs_needed <= _USABLE_SHARE * self.max_runs:
            return ""
        verdict = "cannot keep" if self.runs_needed > self.max_runs else "barely keeps"
        return (
            f"max_runs ({self.max_runs}) {verdict} the fleet current: measuring every cell once in "
            f"{_RENEWAL_PERIOD.days} days takes {self.runs_needed:.1f} runs at once. "
            f"Raise max_runs to {math.ceil(self.runs_needed / _USABLE_SHARE)}, or lengthen any maintenance windows."
        )


def capacity_for(took_ms: Collection[int], max_runs: int, windows: Sequence[Window], now: datetime) -> Capacity:
    """Return what cells need that last took these times. One with the time 0 is taken to need the others' mean."""
    known_ms = [each for each in took_ms if each]
    share = open_share(windows, now) if windows else 1
    if not known_ms or not share:
        return Capacity(0, max_runs)
    work_s = statistics.fmean(known_ms) * len(took_ms) / 1000
    return Capacity(work_s / (share * _RENEWAL_PERIOD.total_seconds()), max_runs)
