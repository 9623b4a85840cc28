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
from ctxcert_agent.backends.llama_server import LlamaServer
from ctxcert_agent.backends.modeld.backend import Modeld
from ctxcert_agent.backends.ollama import Ollama
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.vllm import Vllm
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target

# In the order of detection. The first three also answer on OpenAI's routes.
BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (LlamaServer, Ollama, Vllm, OpenAI, Modeld)}


def server_root(text: str) -> str:
    """An address as people paste it: with or without a scheme, a slash or an API's path. Or modeld's lease."""
    if text.startswith("file://"):
        return text
    if text.startswith(("/", "~", ".")) or text.endswith(".lease"):
        path = Path(text).expanduser().absolute()
        return (path / "modeld.lease" if os.path.isdir(path) else path).as_uri()  # noqa: PTH112
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.user or url.password or url.query_string:
            raise ConfigError("the backend's URL must not hold credentials or a query")
        if url.scheme not in ("http", "https") or not url.host or not url.port:
            raise ValueError
    except ValueError:
        raise ConfigError(f"{text!r} is not a backend's address; write it as http://127.0.0.1:8080") from None
    return (
        str(url.with_fragment(None))
        .rstrip("/")
        .removesuffix("/chat/completions")
        .removesuffix("/v1")
        .removesuffix("/api")
    )


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Backend]:
    kind = BACKENDS[target.backend or await detect(target)]
    if not kind.takes(target.url):
        raise ConfigError(f"{kind.name} cannot be reached at {target.url}")
    backend = kind(target)
    try:
        yield backend
    finally:
        await backend.close()


async def detect(target: Target) -> str:
    """When nothing fits, the first complaint is the one that tells most: a web page, or a refused connection."""
    complaints = []
    for name, kind in BACKENDS.items():
        if not kind.takes(target.url):
            continue
        try:
            async with connect(replace(target, backend=name)) as backend:
                if await backend.recognise():
                    return name
        except Failure as failure:
            if failure.kind not in (ERROR_KIND_PROTOCOL, ERROR_KIND_UNSUPPORTED):
                raise
            complaints.append(f"; {failure}")
    message = f"{target.url} is none of {', '.join(BACKENDS)}{''.join(complaints[:1])}"
    raise Failure(ERROR_KIND_PROTOCOL, message)
