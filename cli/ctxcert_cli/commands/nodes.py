"""The options and help of `ctxcert nodes`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options
from ctxcert_cli.parsing.lazy import run_action


@click.group(epilog="Example: ctxcert nodes list")
def nodes() -> None:
    """List, pause, resume and remove the members of a fleet."""


@nodes.command(name="list", epilog="Example: ctxcert nodes list --json")
@click.option("--all", "everything", is_flag=True, help="Also list the members that were removed.")
@admin_options
def list_nodes(**options: Any) -> None:
    """List the members, with their running and waiting jobs and any problems."""
    run_action("ctxcert_cli.actions.nodes:list_nodes", options)


@nodes.command(epilog="Example: ctxcert nodes pause gpu-07")
@click.argument("name")
@admin_options
def pause(**options: Any) -> None:
    """Stop measuring on a node. Its agent still checks for changes."""
    run_action("ctxcert_cli.actions.nodes:pause", options)


@nodes.command(epilog="Example: ctxcert nodes resume gpu-07")
@click.argument("name")
@admin_options
def resume(**options: Any) -> None:
    """Let a paused node measure again. It continues from the samples that it already has."""
    run_action("ctxcert_cli.actions.nodes:resume", options)


@nodes.command(epilog="Example: ctxcert nodes remove gpu-07")
@click.argument("name")
@admin_options
def remove(**options: Any) -> None:
    """Remove a node, admin or reader from the fleet at once, and revoke its certificates. Its history is kept."""
    run_action("ctxcert_cli.actions.nodes:remove", options)
