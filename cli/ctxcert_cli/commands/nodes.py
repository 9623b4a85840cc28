"""The options and help of `ctxcert nodes`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options
from ctxcert_cli.parsing.lazy import run_action


@click.group(epilog="Example: ctxcert nodes list")
def nodes() -> None:
    """The fleet's hosts, and the people and programs that have joined."""


@nodes.command(name="list", epilog="Example: ctxcert nodes list --json")
@click.option("--all", "everything", is_flag=True, help="Also those that were removed.")
@admin_options
def list_nodes(**options: Any) -> None:
    """List them, with what is running, why the rest waits, and what needs a look."""
    run_action("ctxcert_cli.actions.nodes:list_nodes", options)


@nodes.command(epilog="Example: ctxcert nodes pause gpu-07")
@click.argument("name")
@admin_options
def pause(**options: Any) -> None:
    """Stop a node's run and give it no more. Its checks go on."""
    run_action("ctxcert_cli.actions.nodes:pause", options)


@nodes.command(epilog="Example: ctxcert nodes resume gpu-07")
@click.argument("name")
@admin_options
def resume(**options: Any) -> None:
    """Give a paused node work again. It goes on from the samples that it has taken."""
    run_action("ctxcert_cli.actions.nodes:resume", options)


@nodes.command(epilog="Example: ctxcert nodes remove gpu-07")
@click.argument("name")
@admin_options
def remove(**options: Any) -> None:
    """Cut off a node, admin or reader at once, and revoke its certificates. Its history is kept."""
    run_action("ctxcert_cli.actions.nodes:remove", options)
