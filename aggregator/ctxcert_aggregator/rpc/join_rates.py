"""How often the join port may be called.

A live token is limited by itself and not by its caller's address. So a roll-out from behind one NAT gets through, even
beside a host that keeps trying a wrong token.
"""

from ctxcert import limits
from ctxcert_aggregator.rpc.buckets import Buckets, Rate


class JoinRates:
    """A token bucket for each token and address. `now_s` is the monotonic clock."""

    def __init__(self) -> None:
        self._buckets = Buckets()

    def allows(self, token_id: str, peer: str, now_s: float) -> bool:
        """Count a call if it is within the limits, and return whether it is. `peer` is gRPC's, with a port."""
        if token_id:
            of_token = Rate(burst=limits.TOKEN_JOINS_BURST, per_s=limits.TOKEN_JOINS_PER_S)
            return self._buckets.take({f"token {token_id}": of_token}, now_s)
        address, _, _ = peer.rpartition(":")
        of_address = Rate(burst=limits.STRANGER_JOINS_BURST, per_s=limits.STRANGER_JOINS_PER_S)
        of_all = Rate(burst=limits.ALL_STRANGERS_JOINS_BURST, per_s=limits.ALL_STRANGERS_JOINS_PER_S)
        return self._buckets.take({f"address {address}": of_address, "strangers": of_all}, now_s)
