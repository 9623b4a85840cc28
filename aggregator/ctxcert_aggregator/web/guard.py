"""What every request must pass, and the headers that every answer carries."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware


def check_access(token: str | None) -> Middleware:
    """Return a middleware that allows only reading, and only with the token or, without one, as localhost."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if token is None and not _names_loopback(request.headers.get("Host", "")):
            # A page from elsewhere can point its own name at 127.0.0.1, and would then be allowed to read us.
            raise web.HTTPMisdirectedRequest(
                text="Without dashboard.token_file, the dashboard answers only as localhost or a loopback address.\n"
            )
        if token is not None and not _is_token(_offered_token(request.headers), token):
            raise web.HTTPUnauthorized(
                text="Send the dashboard's token as a bearer token, or as the password with any user name.\n",
                headers={"WWW-Authenticate": 'Basic realm="ctxcert", charset="UTF-8"'},
            )
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"], text="The dashboard is read-only.\n")
        return await handler(request)

    return check


def headers(content_policy: str) -> dict[str, str]:
    """Return the headers that every answer carries."""
    return {
        "Content-Security-Policy": f"{content_policy}; frame-ancestors 'none'",
        "Cache-Control": "no-store",  # a page from a cache could show a certificate that has since been revoked
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "Server": "ctxcert",
        "X-Content-Type-Options": "nosniff",
    }


def _names_loopback(host_header: str) -> bool:
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _offered_token(request_headers: Mapping[str, str]) -> bytes:
    """Return the bearer token or the password of a request. It is empty if there is neither."""
    scheme, _, value = request_headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    if scheme.lower() != "basic":
        return b""
    try:
        _user, _, password = base64.b64decode(value).partition(b":")
    except ValueError:
        return b""
    return password


def _is_token(offered: bytes, token: str) -> bool:
    """Compare the digests. They have one length, so the time taken gives away neither the token's length nor text."""
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(token.encode()).digest())
