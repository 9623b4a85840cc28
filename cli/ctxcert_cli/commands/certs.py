"""The options and help of `ctxcert certs`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.parsing.admin_options import admin_options, selector_options
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.values import ANY_FOLDER, EXISTING_FILE, NUMBER


@click.group(epilog="Example: ctxcert certs list")
def certs() -> None:
    """List, show, export, verify and revoke certificates, and manage their signing keys."""


@certs.command(name="list", epilog="Example: ctxcert certs list --label rack=a --model 'qwen*'")
@selector_options
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also list the certificates of cells, profiles and nodes that no longer exist.",
)
@admin_options
def list_certs(**options: Any) -> None:
    """List the latest certificate of each cell and profile. A certificate that is not valid shows no context."""
    run_action("ctxcert_cli.actions.certs.manage:list_certs", options)


@certs.command(epilog="Example: ctxcert certs show 42")
@click.argument("number", type=NUMBER)
@admin_options
def show(**options: Any) -> None:
    """Show a certificate's record, and the history of its node, model and profile."""
    run_action("ctxcert_cli.actions.certs.manage:show", options)


@certs.command(epilog="Example: ctxcert certs revoke 42 --reason 'a fan had failed'")
@click.argument("number", type=NUMBER)
@click.option(
    "--reason", required=True, help="Why it is revoked. This is kept with the certificate and in the audit log."
)
@admin_options
def revoke(**options: Any) -> None:
    """Withdraw a certificate and its evidence. The cell is measured again, unless its node is paused."""
    run_action("ctxcert_cli.actions.certs.manage:revoke", options)


@certs.command(epilog="Example: ctxcert certs export 42 --output 42.json")
@click.argument("number", type=NUMBER)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="The file to write. [default: stdout]")
@click.option(
    "--state-dir", type=ANY_FOLDER, help="The state directory of an aggregator, an admin's login or `ctxcert certify`."
)
def export(**options: Any) -> None:
    """Write a record with all of its evidence, signed."""
    run_action("ctxcert_cli.actions.certs.export:export", options)


@certs.command(
    epilog="""Example: ctxcert certs verify 42.json --keys keys.pem

Exit status: 0 it is valid, 1 it is refused or has ended, 2 wrong usage."""
)
@click.argument("file", type=EXISTING_FILE)
@click.option("--keys", type=EXISTING_FILE, required=True, help="The signing keys to trust, from `ctxcert certs keys`.")
def verify(**options: Any) -> None:
    """Check an exported record offline: its signatures, and that its evidence leads to its verdict."""
    run_action("ctxcert_cli.actions.certs.verify:verify", options)


@certs.command(name="keys", epilog="Example: ctxcert certs keys > keys.pem")
@click.option(
    "--state-dir", type=ANY_FOLDER, help="The state directory of an agent, an aggregator, a login or `ctxcert certify`."
)
def list_keys(**options: Any) -> None:
    """Print the public keys that records are signed with, as PEM."""
    run_action("ctxcert_cli.actions.certs.keys:list_keys", options)


@certs.command(name="rotate-key", epilog="Example: ctxcert certs rotate-key")
@click.option("--compromised", is_flag=True, help="Stop trusting the earlier keys, and sign every record again.")
@admin_options
def rotate_key(**options: Any) -> None:
    """Sign new records with a new key. The old key signs the new one, and older records can still be verified."""
    run_action("ctxcert_cli.actions.certs.manage:rotate_key", options)


@certs.command(
    name="rotate-ca",
    epilog="""\b
Examples:
  ctxcert certs rotate-ca start     # create a new CA; members move to it automatically
  ctxcert certs rotate-ca           # show who has not moved yet
  ctxcert certs rotate-ca switch    # use only the new CA
  ctxcert certs rotate-ca finish    # forget the old one; until then, `undo` takes a step back""",
)
@click.argument("step", type=click.Choice(["start", "switch", "finish", "undo"]), required=False)
@click.option("--force", is_flag=True, help="Switch or finish even if that locks out members that have not moved.")
@admin_options
def rotate_ca(**options: Any) -> None:
    """Replace the fleet's TLS certificate authority (CA). The hosts do not have to join again.

    Without a step, it shows the progress and changes nothing.
    """
    run_action("ctxcert_cli.actions.certs.rotate_ca:rotate_ca", options)
