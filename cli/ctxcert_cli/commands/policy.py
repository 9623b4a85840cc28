"""The options and help of `ctxcert policy`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.values import EXISTING_FILE


@click.group(epilog="Example: ctxcert policy check policy.toml")
def policy() -> None:
    """Show, check and apply a fleet's profiles, which set the workload and the time budgets.

    A new fleet has the built-in profile `agentic`.
    """


@policy.command(epilog="Example: ctxcert policy show > policy.toml")
@admin_options
def show(**options: Any) -> None:
    """Print the fleet's profiles as a policy file, with every default written out."""
    run_action("ctxcert_cli.actions.policy:show", options)


@policy.command(epilog="Example: ctxcert policy check policy.toml")
@click.argument("file", type=EXISTING_FILE)
@admin_options
def check(**options: Any) -> None:
    """Show what applying FILE would change, by judging the stored evidence under its profiles."""
    run_action("ctxcert_cli.actions.policy:check", options)


@policy.command(epilog="Example: ctxcert policy apply policy.toml")
@click.argument("file", type=EXISTING_FILE)
@admin_options
def apply(**options: Any) -> None:
    """Replace the fleet's profiles with those in FILE. Stored evidence is reused, and only the rest is measured."""
    run_action("ctxcert_cli.actions.policy:apply", options)
