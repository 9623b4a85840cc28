"""Token buckets, for limits on how often something may be called."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple


class Rate(NamedTuple):
    burst: int
    per_s: int


class Buckets:
    """A bucket for each key. `now_s` is the monotonic clock."""

    def __init__(self) -> None:
        self._full_at_s: dict[Hashable, float] = {}  # when each bucket will be full again. Full ones are dropped
        self._next_sweep_s = 0.0

    def take(self, rates: Mapping[Hashable, Rate], now_s: float) -> bool:
        """Count a call in all of these buckets if each has room for it, and return whether they had."""
        self._drop_full(now_s)
        full_at_s = {}
        for key, rate in rates.items():
            owed_s = max(0, self._full_at_s.get(key, now_s) - now_s)
            if round(owed_s * rate.per_s) >= rate.burst:
                return False
            full_at_s[key] = now_s + owed_s + 1 / rate.per_s
        self._full_at_s |= full_at_s
        return True

    def _drop_full(self, now_s: float) -> None:
        if now_s >= self._next_sweep_s:
            self._full_at_s = {key: full_at_s for key, full_at_s in self._full_at_s.items() if full_at_s > now_s}
            self._next_sweep_s = now_s + 1
