"""The options and help of `ctxcert token`."""

from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.values import DURATION, NUMBER


@click.group(epilog="Example: ctxcert token create --uses 40 --ttl 1d")
def token() -> None:
    """Create, list and revoke the tokens with which hosts, readers and admins join a fleet."""


@token.command(
    epilog="""\b
Examples:
  ctxcert token create
  ctxcert token create --uses 40 --ttl 1d
  ctxcert token create --role admin --name dana"""
)
@click.option(
    "--role",
    type=click.Choice(["agent", "reader", "admin"]),
    default="agent",
    show_default=True,
    help="What the holder joins as.",
)
@click.option(
    "--uses", type=NUMBER, metavar="N", default=1, show_default=True, help="How many times the token can be used."
)
@click.option("--ttl", type=DURATION, default="1h", show_default=True, help="How long the token is valid.")
@click.option("--name", default="", help="Allow only this name to join. Use this to let a node join again.")
@admin_options
def create(**options: Any) -> None:
    """Print a join string: the aggregator's address, the fingerprint of its CA, and a secret."""
    run_action("ctxcert_cli.actions.token:create", options)


@token.command(name="list", epilog="Example: ctxcert token list")
@admin_options
def list_tokens(**options: Any) -> None:
    """List the tokens that can still be used. Their secrets are not kept, so none is shown."""
    run_action("ctxcert_cli.actions.token:list_tokens", options)


@token.command(epilog="Example: ctxcert token revoke 3f9c0a17d2b44e61")
@click.argument("token_id", metavar="ID")
@admin_options
def revoke(**options: Any) -> None:
    """Revoke a token. Anyone who has already joined with it keeps their access."""
    run_action("ctxcert_cli.actions.token:revoke", options)
