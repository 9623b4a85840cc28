"""The table of backends, and telling which one is at an address."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from yarl import URL

from ctxcert.errors import ConfigError
from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.backends.llama_server import LlamaServer
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.config import Target
from ctxcert_agent.failure import Failure

# In the order of detection: the others also answer on OpenAI's routes.
BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (LlamaServer, OpenAI)}


def server_root(text: str) -> str:
    """An address as people paste it: with or without a scheme, a slash or an API's path."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.user or url.password or url.query_string:
            raise ConfigError("the backend's URL must not hold credentials or a query")
        if url.scheme not in ("http", "https") or not url.host or not url.port:
            raise ValueError
    except ValueError:
        raise ConfigError(f"{text!r} is not a backend's address; write it as http://127.0.0.1:8080") from None
    return str(url.with_fragment(None)).rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Backend]:
    backend = BACKENDS[target.backend or await detect(target)](target)
    try:
        yield backend
    finally:
        await backend.close()


async def detect(target: Target) -> str:
    for name in BACKENDS:
        async with connect(replace(target, backend=name)) as backend:
            if await backend.recognise():
                return name
    raise Failure(ERROR_KIND_PROTOCOL, f"{target.url} answers, but not as any of: {', '.join(BACKENDS)}")
