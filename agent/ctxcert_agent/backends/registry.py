"""The table of backends, and telling which one is at an address."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from yarl import URL

from ctxcert.errors import ConfigError
from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL, ERROR_KIND_UNSUPPORTED
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.backends.http import API_VERSION
from ctxcert_agent.backends.llama_server import LlamaServer
from ctxcert_agent.backends.llama_swap import LlamaSwap
from ctxcert_agent.backends.lm_studio import LmStudio
from ctxcert_agent.backends.modeld.backend import Modeld
from ctxcert_agent.backends.modeld.lease import LEASE_FILE
from ctxcert_agent.backends.ollama import Ollama
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.ovms import Ovms
from ctxcert_agent.backends.sglang import Sglang
from ctxcert_agent.backends.tgi import Tgi
from ctxcert_agent.backends.vllm import Vllm
from ctxcert_agent.failure import Dropped, Failure
from ctxcert_agent.target import Target

# In the order of detection. A backend that also answers on OpenAI's routes must come before OpenAI.
_KINDS: list[type[Backend]] = [
    LlamaSwap,  # first, since it passes other routes on, and may load a model for them
    LlamaServer,
    Ollama,
    Vllm,
    Sglang,
    LmStudio,
    Ovms,
    Tgi,
    OpenAI,
    Modeld,
]
BACKENDS = {kind.name: kind for kind in _KINDS}

_API_PATHS = ("/chat/completions", "/v1", "/api")  # in the order in which they are cut off a URL's end


def server_root(text: str) -> str:
    """Return a backend's root URL from an address as people paste it.

    That may be with or without a scheme, a final slash or an API's path. The path of modeld's lease, or of the folder
    that holds it, gives a file URL.
    """
    if text.startswith("file://"):
        return text
    if text.startswith(("/", "~", ".")) or text.endswith(".lease"):
        return _lease_url(text)
    root = str(_http_url(text).with_fragment(None)).rstrip("/")
    for path in _API_PATHS:
        shorter = root.removesuffix(path)
        if path != "/v1" or not API_VERSION.search(URL(shorter).path):  # /v2 alone would say that the routes are there
            root = shorter
    return root


def _lease_url(text: str) -> str:
    path = Path(text).expanduser().absolute()
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a folder that we may not enter)
        path /= LEASE_FILE
    return path.as_uri()


def _http_url(text: str) -> URL:
    address = text.strip()
    if "://" not in address:
        address = f"http://{address}"
    with contextlib.suppress(ValueError):
        url = URL(address)
        if url.user or url.password or url.query_string:
            raise ConfigError("the backend's URL must not hold credentials or a query")
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    raise ConfigError(f"{text!r} is not a backend's address; write it as http://127.0.0.1:8080")


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Backend]:
    """Yield the target's backend, detecting its kind if need be, and close it afterwards."""
    kind = BACKENDS[target.backend or await detect(target)]
    if not kind.accepts_url(target.url):
        raise ConfigError(f"{kind.name} cannot be reached at {target.url}")
    backend = kind(target)
    try:
        yield backend
    finally:
        await backend.close()


async def detect(target: Target) -> str:
    """Return the name of the backend at the target's address."""
    name, failures = await _first_recognised(target)
    if name and any(isinstance(failure, Dropped) for failure in failures):
        # It may have come up just now, too late to answer as its own kind.
        name, failures = await _first_recognised(target)
    if name:
        return name
    if failures and isinstance(failures[0], Dropped):
        raise failures[0]
    message = f"{target.url} is none of {', '.join(BACKENDS)}"
    if failures:
        message += f"; {failures[0]}"  # the first one tells most, such as that the address serves a web page
    raise Failure(ERROR_KIND_PROTOCOL, message)


async def _first_recognised(target: Target) -> tuple[str | None, list[Failure]]:
    """Return the first kind that recognises the backend, if any does, and how the kinds before it failed."""
    failures: list[Failure] = []
    for name, kind in BACKENDS.items():
        if not kind.accepts_url(target.url):
            continue
        try:
            async with connect(replace(target, backend=name)) as backend:
                if await backend.recognise():
                    return name, failures
        except Dropped as failure:  # a server that speaks another protocol may close the connection too
            failures.append(failure)
        except Failure as failure:
            if failure.kind not in (ERROR_KIND_PROTOCOL, ERROR_KIND_UNSUPPORTED):
                raise
            failures.append(failure)
    return None, failures
