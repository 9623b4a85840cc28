"""`ctxcert aggregator`: setting one up, running it, and backing it up."""

import gc
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import click

from ctxcert.errors import ConfigError
from ctxcert_cli.connect.paths import become_owner, config_option, state_option, user_name, write_config


@click.group(epilog="Example: ctxcert aggregator init --address certs.example.net")
def aggregator() -> None:
    """The service that schedules a fleet's runs and issues its certificates."""


@aggregator.command(
    epilog="""\b
Examples:
  ctxcert aggregator init --address certs.example.net
  ctxcert aggregator init --address certs.example.net --from-backup ctxcert.tar.gz"""
)
@click.option("--address", metavar="HOST[:PORT]", help="Where agents will dial. Needed unless the config file exists.")
@click.option("--from-backup", type=click.File("rb"), help="Restore this backup instead of starting afresh.")
@config_option("aggregator")
@state_option("aggregator")
def init(address: str | None, from_backup: BinaryIO | None, config: Path, state_dir: Path) -> None:
    """Write the config file, and make the store and the fleet's certificate authority."""
    import asyncio

    from ctxcert.text.toml import load_toml
    from ctxcert_aggregator.admin import state_dir as state
    from ctxcert_aggregator.config.file import AggregatorConfig, dialled_address
    from ctxcert_aggregator.store.audit import Act

    try:
        address = address and dialled_address(address)
    except ValueError as error:
        raise ConfigError(f"--address: {error}") from None
    if not os.path.lexists(config):
        if not address:
            raise ConfigError(f"{config} does not exist yet; pass --address with the name that agents will dial")
        write_config(config, f'# The other keys are in docs/fleet.md.\naddress = "{address}"\n')
    settings = load_toml(config, AggregatorConfig)
    if address and address != settings.address:
        raise ConfigError(f"{config} has the address {settings.address}; change it there, or leave --address out")
    act = Act(datetime.now(UTC), f"local:{user_name()}")
    become_owner(state_dir)
    if from_backup:
        asyncio.run(state.restore(state_dir, from_backup, act, settings.database))
        click.echo("Restored. Every certificate is stale until it is measured again, and every token is void.")
        click.echo("Nodes that joined after the backup must join again. Remove again any that you removed after it.")
        click.echo("The signing keys are those of the backup. Repeat any later `certs rotate-key --compromised` now.")
    elif state.is_initialised(state_dir):
        click.echo(f"{state_dir} holds an aggregator already; nothing was changed.")
    else:
        asyncio.run(state.initialise(state_dir, act, settings.database))
        click.echo(f"Initialised {state_dir}. Agents need to reach TCP ports {' and '.join(map(str, settings.ports))}.")
        click.echo("Next: start `ctxcert aggregator run`, then `ctxcert token create`.")


@aggregator.command(epilog="Example: ctxcert aggregator run")
@config_option("aggregator")
@state_option("aggregator")
def run(config: Path, state_dir: Path) -> None:
    """Serve the fleet until stopped."""
    import asyncio

    from ctxcert.system.service import configure_logs
    from ctxcert.text.toml import load_toml
    from ctxcert_aggregator import server
    from ctxcert_aggregator.config.file import AggregatorConfig
    from ctxcert_cli.terminal.signals import until_signalled

    if not os.path.lexists(config):
        raise ConfigError(f"{config} does not exist; run `ctxcert aggregator init` first, or pass --config")
    settings = load_toml(config, AggregatorConfig)
    become_owner(state_dir)
    configure_logs("info")
    # Every call leaves cycles behind. Walking the libraries' objects for each few hundred of them is wasted.
    gc.freeze()
    gc.set_threshold(20_000)
    asyncio.run(until_signalled(server.run(settings, state_dir)))


@aggregator.command(epilog="Example: ctxcert aggregator backup /srv/backups/ctxcert.tar.gz")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@config_option("aggregator")
@state_option("aggregator")
def backup(file: Path, config: Path, state_dir: Path) -> None:
    """Write the store and the authority's key to FILE. The aggregator may keep running."""
    from ctxcert.text.toml import load_toml
    from ctxcert_aggregator.admin.state_dir import back_up
    from ctxcert_aggregator.config.file import AggregatorConfig
    from ctxcert_aggregator.store.audit import Act
    from ctxcert_aggregator.store.db.schema import STORE_FILE

    elsewhere = not os.path.lexists(state_dir / STORE_FILE) and os.path.lexists(config)
    database = load_toml(config, AggregatorConfig).database if elsewhere else None
    back_up(state_dir, file, Act(datetime.now(UTC), f"local:{user_name()}"), database)
    click.echo(f"Wrote {file}. It holds the authority's key, so keep it as you would a password.")


@aggregator.command(name="move-store", epilog="Example: ctxcert aggregator move-store")
@config_option("aggregator")
@state_option("aggregator")
def move_store(config: Path, state_dir: Path) -> None:
    """Move the SQLite store into the empty PostgreSQL database that the config names. Stop the aggregator first."""
    from ctxcert.text.toml import load_toml
    from ctxcert_aggregator.admin import state_dir as state
    from ctxcert_aggregator.config.file import AggregatorConfig
    from ctxcert_aggregator.store.audit import Act

    if not (database := load_toml(config, AggregatorConfig).database):
        raise ConfigError(f"{config} has no `database`; set it to the URL of an empty PostgreSQL database")
    act = Act(datetime.now(UTC), f"local:{user_name()}")
    become_owner(state_dir)
    counts = state.move_store(state_dir, database, act)
    click.echo(f"Moved {counts['records']} records, {counts['samples']} samples and {counts['nodes']} nodes.")
    click.echo(f"Every row was read back and compared. The old store is kept as {state_dir / state.MOVED_FILE}.")
