"""`ctxcert login`."""

import asyncio
from pathlib import Path

import click

from ctxcert import limits
from ctxcert.system import state
from ctxcert.text.files import read_stdin
from ctxcert.trust import joining


def login(join_string: str, name: str, state_dir: Path) -> None:
    if join_string == "-":
        join_string = read_stdin(limits.SETTINGS_FILE_BYTES).decode(errors="replace")
    parsed = joining.parse_join_string(join_string)
    with state.own(state_dir):
        identity = asyncio.run(joining.join(parsed, name, state_dir, as_agent=False))
    click.echo(f"Logged in to {identity.address} as {identity.name}. The identity is in {state_dir}.")
