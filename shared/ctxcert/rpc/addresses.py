"""Addresses of aggregators, and the names of nodes and users."""

import re
from urllib.parse import urlsplit

DEFAULT_PORT = 7461


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of HOST or HOST:PORT. Raise ValueError for anything else."""
    problem = f"{address!r} is not an address; write it as HOST or HOST:PORT, with an IPv6 host in brackets"
    try:
        parts = urlsplit(f"//{address.strip()}")
        port = DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        raise ValueError(problem) from None
    host = parts.hostname or ""
    has_url_parts = parts.path or parts.username or parts.query
    if has_url_parts or port == 0 or not re.fullmatch(r"[a-z0-9_.:-]+", host):
        raise ValueError(problem)
    return host, port


def join_address(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 host in brackets."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def normal_address(address: str) -> str:
    """Return an address in lower case and with its port."""
    host, port = split_address(address)
    return join_address(host, port)


def checked_name(name: str) -> str:
    """Return the name of a node or a user unchanged. Raise ValueError if it is not allowed."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}", name):
        raise ValueError(f"{name!r} is not a name: use up to 64 letters, digits and . _ @ -, a letter or digit first")
    return name
