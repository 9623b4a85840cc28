"""The options and help of `ctxcert recertify`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options, selector_options
from ctxcert_cli.parsing.lazy import run_action


@click.command(
    epilog="""\b
Examples:
  ctxcert recertify --all --dry-run
  ctxcert recertify --node 'gpu-0*' --model qwen3-8b --now"""
)
@selector_options
@click.option("--all", "everything", is_flag=True, help="Measure every model on every node.")
@click.option("--now", is_flag=True, help="Do not wait for a maintenance window. Live users still come first.")
@click.option("--dry-run", is_flag=True, help="List what would be measured, and estimate the time.")
@admin_options
def recertify(**options: Any) -> None:
    """Measure models in a fleet again. Their certificates stay valid in the meantime."""
    run_action("ctxcert_cli.actions.recertify:recertify", options)
