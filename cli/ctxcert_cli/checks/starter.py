"""The config file that `agent join` writes when there is none."""

import asyncio
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import click

from ctxcert.errors import CannotMeasure
from ctxcert_agent.backends.registry import server_root
from ctxcert_agent.cells.discovery import find_backend
from ctxcert_agent.target import Target


def normal_urls(urls: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(server_root, urls)))


def agent_config(urls: Sequence[str]) -> str:
    lines = ["# The other keys are in docs/fleet.md."]
    if contenox := shutil.which("contenox"):  # the service has another PATH
        lines.append(f"contenox = {_quoted(str(Path(contenox).absolute()))}")
    for url in normal_urls(urls) or _found():
        lines += ["", "[[backends]]", f"url = {_quoted(url)}"]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _found() -> list[str]:
    try:
        return [asyncio.run(find_backend(Target(url=""))).url]
    except CannotMeasure:
        click.echo("No backend answers at the usual addresses.", err=True)
        return []
