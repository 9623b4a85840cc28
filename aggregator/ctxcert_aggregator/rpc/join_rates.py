"""How often the join port may be called.

A live token is limited by itself and not by its caller's address. So a roll-out from behind one NAT gets through, even
beside a host that keeps trying a wrong token.
"""

from typing import NamedTuple


class _Rate(NamedTuple):
    burst: int
    per_s: int


_OF_TOKEN = _Rate(burst=2000, per_s=20)
_OF_STRANGER = _Rate(burst=20, per_s=1)  # calls without a live token, from one address
_OF_ALL_STRANGERS = _Rate(burst=200, per_s=10)


class JoinRates:
    """A token bucket for each token and address. `now_s` is the monotonic clock."""

    def __init__(self) -> None:
        self._full_at_s: dict[str, float] = {}  # when each bucket will be full again. Full ones are dropped
        self._next_sweep_s = 0.0

    def allows(self, token_id: str, peer: str, now_s: float) -> bool:
        """Count a call if it is within the limits, and return whether it is. `peer` is gRPC's, with a port."""
        self._drop_full_buckets(now_s)
        if token_id:
            rates = {f"token {token_id}": _OF_TOKEN}
        else:
            address, _, _ = peer.rpartition(":")
            rates = {f"address {address}": _OF_STRANGER, "strangers": _OF_ALL_STRANGERS}
        full_at_s = {}
        for key, rate in rates.items():
            owed_s = max(0, self._full_at_s.get(key, now_s) - now_s)
            if round(owed_s * rate.per_s) >= rate.burst:
                return False
            full_at_s[key] = now_s + owed_s + 1 / rate.per_s
        self._full_at_s |= full_at_s
        return True

    def _drop_full_buckets(self, now_s: float) -> None:
        if now_s >= self._next_sweep_s:
            self._full_at_s = {key: full_at_s for key, full_at_s in self._full_at_s.items() if full_at_s > now_s}
            self._next_sweep_s = now_s + 1
