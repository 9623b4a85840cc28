"""Finding a backend when the operator names none."""

import os
from dataclasses import replace

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert_agent.backends.registry import BACKENDS, detect, server_root
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target


def _addresses(backend: str | None) -> list[str]:
    """Return the URLs to try: those in CTXCERT_SEARCH, or else the usual ones of this backend or of all."""
    listed = os.environ.get("CTXCERT_SEARCH")
    if listed is not None:
        return [server_root(url) for url in listed.split()]
    urls = [kind.usual_url() for name, kind in BACKENDS.items() if backend in (None, name)]
    return list(dict.fromkeys(url for url in urls if url))  # two kinds of backend may have the same usual port


async def search(target: Target) -> tuple[list[Target], list[str]]:
    """Return the target at each address that has a backend, with its kind; and for each other address, why not."""
    found = []
    misses = []
    for url in _addresses(target.backend):
        candidate = replace(target, url=url)
        try:
            kind = await detect(candidate)
        except Failure as failure:
            names_the_place = url.removeprefix("file://") in str(failure)
            misses.append(str(failure) if names_the_place else f"{url}: {failure}")
            continue
        if target.backend in (None, kind):
            found.append(replace(candidate, backend=kind))
        else:
            misses.append(f"{url} is {kind}")
    return found, misses


async def find_backend(target: Target) -> Target:
    """Return the target with the address and kind of the one backend that is running.

    Finding several is an error: a certification takes long, and a guess could spend that time on the wrong one.
    """
    found, misses = await search(target)
    if len(found) > 1:
        listed = ", ".join(f"{each.backend} at {each.url}" for each in found)
        raise ConfigError(f"several backends are running ({listed}); choose one with --url or --backend")
    if not found:
        raise CannotMeasure("\n  ".join(["no backend was found; start one, pass --url, or try --demo.", *misses]))
    return found[0]
