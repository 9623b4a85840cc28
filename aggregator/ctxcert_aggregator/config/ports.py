"""The ports that the config names: what may be written for one, opening it, and saying why that failed."""

import errno
import ipaddress
import os
import socket
from typing import Annotated

from pydantic import AfterValidator, Field

HIGHEST_PORT = 65535


def _normal_ip_address(text: str) -> str:
    return str(ipaddress.ip_address(text))


Port = Annotated[int, Field(ge=1, le=HIGHEST_PORT)]
IpAddress = Annotated[str, AfterValidator(_normal_ip_address)]


def open_port(host: str, port: int) -> socket.socket:
    """Return a listening socket. On "::" it takes IPv4 too, where the system allows that."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    dual_stack = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, dualstack_ipv6=dual_stack)


def why_not_opened(error: OSError, *, if_in_use: str) -> str:
    """Return why `open_port` failed. `if_in_use` is the advice for a port that another program holds."""
    if error.errno == errno.EADDRINUSE:
        return f"address in use; {if_in_use}"
    return os.strerror(error.errno or 0)
