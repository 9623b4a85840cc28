"""The options and help of `ctxcert audit`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.values import NUMBER


@click.command(epilog="Example: ctxcert audit --node gpu-07")
@click.option("--node", default="", help="Show only the entries about this node.")
@click.option(
    "--limit",
    type=NUMBER,
    metavar="N",
    default=100,
    show_default=True,
    help="Show only this many of the latest entries.",
)
@admin_options
def audit(**options: Any) -> None:
    """Show who joined, what was issued and revoked, and what admins did."""
    run_action("ctxcert_cli.actions.audit:audit", options)
