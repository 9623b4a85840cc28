"""The options and help of `ctxcert aggregator`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.parsing.install_options import dry_run_option, purge_option, root_option
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.service_options import config_option, state_option
from ctxcert_cli.services.first_start import start_afterwards


@click.group(epilog="Example: ctxcert aggregator init --address certs.example.net")
def aggregator() -> None:
    """Set up, run and back up the service that schedules a fleet's runs and issues its certificates."""


@aggregator.command(epilog="Example: sudo ctxcert aggregator install")
@dry_run_option
@root_option
def install(**options: Any) -> None:
    """Set up the aggregator's user, folders and systemd service, or bring them up to date. `init` then starts it."""
    run_action("ctxcert_cli.actions.install:install", options | {"kind": "aggregator"})


@aggregator.command(epilog="Example: sudo ctxcert aggregator uninstall")
@purge_option
@dry_run_option
@root_option
def uninstall(**options: Any) -> None:
    """Stop and remove the aggregator's systemd service. Its state, config and user are kept."""
    run_action("ctxcert_cli.actions.install:uninstall", options | {"kind": "aggregator"})


@aggregator.command(
    epilog="""\b
Examples:
  ctxcert aggregator init --address certs.example.net
  ctxcert aggregator init --address certs.example.net --from-backup ctxcert.tar.gz"""
)
@click.option(
    "--address",
    metavar="HOST[:PORT]",
    help="The address that agents connect to. It is needed unless the config file exists.",
)
@click.option("--from-backup", type=click.File("rb"), help="Restore this backup instead of starting a new fleet.")
@config_option("aggregator")
@state_option("aggregator")
def init(**options: Any) -> None:
    """Write the config file, and create the database and the fleet's certificate authority (CA)."""
    start_afterwards("aggregator", options["config"], options["state_dir"])
    run_action("ctxcert_cli.actions.aggregator.files:init", options)


@aggregator.command(epilog="Example: ctxcert aggregator run")
@config_option("aggregator")
@state_option("aggregator")
def run(**options: Any) -> None:
    """Run the aggregator in the foreground."""
    run_action("ctxcert_cli.actions.aggregator.run:run", options)


@aggregator.command(epilog="Example: ctxcert aggregator backup /srv/backups/ctxcert.tar.gz")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@config_option("aggregator")
@state_option("aggregator")
def backup(**options: Any) -> None:
    """Write the database and the key of the fleet's CA to FILE. The aggregator may keep running."""
    run_action("ctxcert_cli.actions.aggregator.files:backup", options)


@aggregator.command(name="move-store", epilog="Example: ctxcert aggregator move-store")
@config_option("aggregator")
@state_option("aggregator")
def move_store(**options: Any) -> None:
    """Move the SQLite data into the empty PostgreSQL database that the config names. Stop the aggregator first."""
    run_action("ctxcert_cli.actions.aggregator.files:move_store", options)
