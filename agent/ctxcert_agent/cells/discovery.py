"""Finding a backend when the operator names none."""

import os
from dataclasses import replace

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert_agent.backends.registry import BACKENDS, detect, server_root
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target


def _addresses(backend: str | None) -> list[str]:
    if (listed := os.environ.get("CTXCERT_SEARCH")) is not None:
        return [server_root(url) for url in listed.split()]
    return [url for name, kind in BACKENDS.items() if backend in (None, name) and (url := kind.usual_url())]


async def find_backend(target: Target) -> Target:
    """Never a guess between two: a certification takes long, and would be of the wrong one."""
    found, tried = [], []
    for url in _addresses(target.backend):
        candidate = replace(target, url=url)
        try:
            kind = await detect(candidate)
        except Failure as failure:
            tried.append(str(failure))
            continue
        if target.backend in (None, kind):
            found.append(replace(candidate, backend=kind))
        else:
            tried.append(f"{url} is {kind}")
    if len(found) > 1:
        listed = ", ".join(f"{each.backend} at {each.url}" for each in found)
        raise ConfigError(f"several backends are running ({listed}); choose one with --url or --backend")
    if not found:
        raise CannotMeasure("\n  ".join(["no backend was found; start one, pass --url, or try --demo.", *tried]))
    return found[0]
