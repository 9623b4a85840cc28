"""Where a backend listens, and connecting to it."""

import asyncio
import errno
import functools
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.failure import Failure

_NEXT_ADDRESS_S = 0.25  # a name may have an address that never answers


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: bool = False
    # The address that last answered, so that no timed turn waits for a resolver.
    _reached: list[str] = field(default_factory=list, compare=False, repr=False)

    async def connect(self, new_protocol: Callable[[], asyncio.Protocol]) -> asyncio.Transport:
        """Raises OSError, and takes as long as the system lets it."""
        host = self._reached.pop() if self._reached else self.host
        transport, _ = await asyncio.get_running_loop().create_connection(
            new_protocol,
            host,
            self.port,
            ssl=_trusted_roots() if self.tls else None,
            server_hostname=self.host.rstrip(".") if self.tls else None,
            happy_eyeballs_delay=None if host.replace(".", "").isdigit() or ":" in host else _NEXT_ADDRESS_S,
        )
        if (peer := transport.get_extra_info("peername")) and not any(peer[3:]):  # a link-local one needs its scope
            self._reached[:] = [peer[0]]
        return transport


@functools.cache
def _trusted_roots() -> ssl.SSLContext:
    """Reading them takes tens of milliseconds, which a timed turn must not pay for."""
    return ssl.create_default_context()


def unreachable(place: str, error: Exception) -> Failure:
    # By its text, since asyncio folds the errors of a name's several addresses into one that has no number.
    cause = "connection refused" if f"[Errno {errno.ECONNREFUSED}]" in str(error) else str(error) or repr(error)
    return Failure(ERROR_KIND_UNREACHABLE, f"cannot connect to {place}: {cause}")
