"""Where a backend listens, and connecting to it."""

import asyncio
import errno
import functools
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.failure import Failure

_NEXT_ADDRESS_S = 0.25  # a name may have an address that never answers


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: bool = False

    async def connect(self, new_protocol: Callable[[], asyncio.Protocol]) -> asyncio.Transport:
        """Raises OSError, and takes as long as the system lets it."""
        transport, _ = await asyncio.get_running_loop().create_connection(
            new_protocol,
            self.host,
            self.port,
            ssl=_trusted_roots() if self.tls else None,
            happy_eyeballs_delay=None if self.host.replace(".", "").isdigit() else _NEXT_ADDRESS_S,
        )
        return transport


@functools.cache
def _trusted_roots() -> ssl.SSLContext:
    """Reading them takes tens of milliseconds, which a timed turn must not pay for."""
    return ssl.create_default_context()


def unreachable(place: str, error: Exception) -> Failure:
    # By its text, since asyncio folds the errors of a name's several addresses into one that has no number.
    cause = "connection refused" if f"[Errno {errno.ECONNREFUSED}]" in str(error) else str(error) or repr(error)
    return Failure(ERROR_KIND_UNREACHABLE, f"cannot connect to {place}: {cause}")
