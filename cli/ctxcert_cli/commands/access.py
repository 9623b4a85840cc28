"""`ctxcert token`, `login` and `audit`: who may come in, and what they did."""

import sys
from pathlib import Path

import click

from ctxcert_cli.commands.admin_options import DURATION, NUMBER, admin_options
from ctxcert_cli.connect.paths import login_dir, user_name


@click.group(epilog="Example: ctxcert token create --uses 40 --ttl 1d")
def token() -> None:
    """Join tokens."""


@token.command(
    epilog="""\b
Examples:
  ctxcert token create
  ctxcert token create --uses 40 --ttl 1d
  ctxcert token create --role admin --name dana"""
)
@click.option("--role", type=click.Choice(["agent", "reader", "admin"]), default="agent", show_default=True)
@click.option("--uses", type=NUMBER, metavar="N", default=1, show_default=True, help="How many may join with it.")
@click.option("--ttl", type=DURATION, default="1h", show_default=True, help="How long it lasts.")
@click.option("--name", default="", help="The one name that it grants. Use this to let a node join again.")
@admin_options
def create(role: str, uses: int, ttl: float, name: str, state_dir: Path, as_json: bool) -> None:
    """Print a join string: the aggregator's address, the pin of its CA, and a secret."""
    from ctxcert.text.times import format_moment
    from ctxcert.v1.admin_service_pb2 import CreateTokenRequest, Token
    from ctxcert.v1.identity_service_pb2 import Role
    from ctxcert_cli.connect.admin_client import ask, printed_as_json

    request = CreateTokenRequest(role=Role.Value(f"ROLE_{role.upper()}"), uses=uses, lifetime_s=ttl, name=name)
    made = ask(state_dir, "CreateToken", request, Token)
    if not printed_as_json(made, as_json):
        click.echo(made.join_string)
        command, times = "agent join" if role == "agent" else "login", "once" if uses == 1 else f"{uses} times"
        until = format_moment(made.expires_at)
        click.echo(f"Token {made.id} works {times} until {until}, with `ctxcert {command}`.", err=True)


@token.command(epilog="Example: ctxcert token revoke 3f9c0a17d2b44e61")
@click.argument("token_id", metavar="ID")
@admin_options
def revoke(token_id: str, state_dir: Path, as_json: bool) -> None:
    """End a token early. Those who have joined with it stay."""
    from ctxcert.v1.admin_service_pb2 import RevokeTokenRequest, Token
    from ctxcert_cli.connect.admin_client import ask, printed_as_json, say

    if not printed_as_json(ask(state_dir, "RevokeToken", RevokeTokenRequest(id=token_id), Token), as_json):
        say(f"Token {token_id} is revoked.")


@click.command(epilog="Example: ctxcert login ctxcert://...")
@click.argument("join_string", metavar="TOKEN")
@click.option("--name", default=user_name, help="Your name, unless the token has one. [default: your user's]")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=login_dir,
    help="Where to keep the identity. [default: ~/.local/state/ctxcert/login]",
)
def login(join_string: str, name: str, state_dir: Path) -> None:
    """Trade an admin's or reader's TOKEN (- reads it from stdin) for an identity, to work from another host."""
    import asyncio

    from ctxcert.system import state
    from ctxcert.trust import joining

    parsed = joining.parse_join_string(sys.stdin.read() if join_string == "-" else join_string)
    with state.own(state_dir):
        identity = asyncio.run(joining.join(parsed, name, state_dir, as_agent=False))
    click.echo(f"Logged in to {identity.address} as {identity.name}. The identity is in {state_dir}.")


@click.command(epilog="Example: ctxcert audit --node gpu-07")
@click.option("--node", default="", help="Only the entries about this node.")
@click.option("--limit", type=NUMBER, metavar="N", default=100, show_default=True, help="How many of the latest.")
@admin_options
def audit(node: str, limit: int, state_dir: Path, as_json: bool) -> None:
    """Show who joined, what was issued and revoked, and what admins did."""
    from ctxcert.v1.admin_service_pb2 import ListAuditRequest, ListAuditResponse
    from ctxcert_cli.connect.admin_client import ask, print_table, printed_as_json

    log = ask(state_dir, "ListAudit", ListAuditRequest(limit=limit, node=node), ListAuditResponse)
    if not printed_as_json(log, as_json):
        rows = [(f"{e.at.ToDatetime():%Y-%m-%dT%H:%M:%SZ}", e.actor, e.action, e.node, e.detail) for e in log.entries]
        print_table(("time", "actor", "action", "node", "detail"), rows, "There are no such entries.")
