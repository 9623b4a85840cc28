"""The config file that `agent join` writes when there is none."""

import asyncio
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import click

from ctxcert.errors import CannotMeasure
from ctxcert_agent.cells.discovery import find_backend
from ctxcert_agent.target import Target


def first_config(urls: Sequence[str]) -> str:
    """Return the text of a config for these backends, or for one at a usual address if none is given."""
    lines = ["# The other keys are in docs/reference/config.md."]
    if contenox := shutil.which("contenox"):  # the service has another PATH
        lines.append(f"contenox = {_toml_string(str(Path(contenox).absolute()))}")
    for url in urls or _discover_urls():
        lines += ["", "[[backends]]", f"url = {_toml_string(url)}"]
    return "\n".join(lines) + "\n"


def _toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _discover_urls() -> list[str]:
    try:
        target = asyncio.run(find_backend(Target(url="")))
    except CannotMeasure:
        click.echo("No backend answers at the usual addresses.", err=True)
        return []
    return [target.url]
