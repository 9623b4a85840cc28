"""The options and help of `ctxcert login`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.connect.owner import user_name
from ctxcert_cli.connect.paths import login_dir
from ctxcert_cli.parsing.lazy import run_action


@click.command(epilog="Example: ctxcert login ctxcert://...")
@click.argument("join_string", metavar="TOKEN")
@click.option("--name", default=user_name, help="Your name, unless the token has one. [default: your user name]")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=login_dir,
    help="Where to keep the identity. [default: ~/.local/state/ctxcert/login]",
)
def login(**options: Any) -> None:
    """Join a fleet as an admin or a reader, to work from another host.

    TOKEN comes from `ctxcert token create`. Give `-` to read it from stdin.
    """
    run_action("ctxcert_cli.actions.login:login", options)
