"""Where a backend listens, and connecting to it."""

import asyncio
import errno
import functools
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.failure import Failure, NotTrusted

_NEXT_ADDRESS_S = 0.25  # a name may have an address that never answers


@dataclass(frozen=True)
class Endpoint:
    """A host and a port. It remembers the address that last answered, so that no timed turn waits for a resolver."""

    host: str
    port: int
    tls: bool = False
    _last_address: list[str] = field(default_factory=list, compare=False, repr=False)  # holds one, or none

    async def connect(self, new_protocol: Callable[[], asyncio.Protocol]) -> asyncio.Transport:
        """Open a connection. Raises OSError, and has no time limit but the system's."""
        # The address is forgotten first, so that the name is resolved again if it no longer answers.
        host = self._last_address.pop() if self._last_address else self.host
        transport, _ = await asyncio.get_running_loop().create_connection(
            new_protocol,
            host,
            self.port,
            ssl=_trusted_roots() if self.tls else None,
            server_hostname=self.host.rstrip(".") if self.tls else None,
            happy_eyeballs_delay=None if _is_address(host) else _NEXT_ADDRESS_S,
        )
        self._remember(transport.get_extra_info("peername"))
        return transport

    def _remember(self, peer: tuple[Any, ...] | None) -> None:
        if not peer:
            return
        address = peer[0]
        ipv6_scope = peer[3:]
        if not any(ipv6_scope):  # a link-local address cannot be used without its scope
            self._last_address[:] = [address]


def _is_address(host: str) -> bool:
    """Return whether a host is an IPv4 or IPv6 address, and not a name."""
    return host.replace(".", "").isdigit() or ":" in host


@functools.cache
def _trusted_roots() -> ssl.SSLContext:
    """Return the system's TLS roots. Reading them takes tens of milliseconds, which a timed turn must not pay for."""
    return ssl.create_default_context()


def unreachable(place: str, error: Exception) -> Failure:
    """Return the failure to report when connecting to a place raised this error."""
    cause = str(error) or repr(error)
    # Found by its text, since asyncio folds the errors of a name's several addresses into one that has no number.
    if f"[Errno {errno.ECONNREFUSED}]" in cause:
        cause = "connection refused"
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = (
            f"its certificate is not trusted ({error.verify_message}). If a private CA issued it, set SSL_CERT_FILE "
            "to that CA's PEM file"
        )
        return NotTrusted(ERROR_KIND_UNREACHABLE, f"cannot connect to {place}: {cause}")
    return Failure(ERROR_KIND_UNREACHABLE, f"cannot connect to {place}: {cause}")
