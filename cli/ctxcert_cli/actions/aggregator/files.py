"""`ctxcert aggregator init`, `backup` and `move-store`, which work on the aggregator's files."""

import asyncio
import os
from pathlib import Path
from typing import BinaryIO

import click

from ctxcert.errors import ConfigError
from ctxcert.text.times import format_moment
from ctxcert.text.toml import load_toml
from ctxcert.v1.admin_service_pb2 import AuditEntry
from ctxcert_aggregator.admin import state_dir as admin
from ctxcert_aggregator.admin.file_names import MOVED_FILE, is_initialised
from ctxcert_aggregator.config.file import AggregatorConfig, dialled_address
from ctxcert_cli.connect.owner import become_owner, user_name
from ctxcert_cli.connect.state_dirs import resolve
from ctxcert_cli.services.first_start import is_installed_for
from ctxcert_cli.terminal.output import write_config
from ctxcert_cli.terminal.printing import say

# What to do about each kind of decision that a restore has undone.
_REDO = {
    "node.join": "join it again, with `ctxcert token create --name {node}`",
    "node.pause": "`ctxcert nodes pause {node}`",
    "node.resume": "`ctxcert nodes resume {node}`",
    "node.remove": "`ctxcert nodes remove {node}`",
    "certificate.revoke": "the cell is measured again; pause {node} if the cause remains",
    "policy.apply": "`ctxcert policy apply` with that policy",
    "key.rotate": "`ctxcert certs rotate-key`, with --compromised if it had that; give readers the new keys",
    "ca.rotate": "hosts that have moved to a later CA must join again",
}


def init(address: str | None, from_backup: BinaryIO | None, config: Path, state_dir: Path) -> None:
    settings = _prepare_config(config, address)
    act = admin.act_of(user_name())
    become_owner(state_dir)
    if from_backup:
        undone = asyncio.run(admin.restore(state_dir, from_backup, act, settings.database))
        click.echo("Restored. Every certificate is stale until it is measured again, and every token is void.")
        _print_undone(undone, state_dir)
    elif is_initialised(state_dir):
        click.echo(f"{state_dir} holds an aggregator already; nothing was changed.")
    else:
        asyncio.run(admin.initialise(state_dir, act, settings.database))
        ports = " and ".join(map(str, settings.ports))
        click.echo(f"Initialised {state_dir}. Agents need to reach TCP ports {ports}.")
        if is_installed_for("aggregator", config, state_dir):
            click.echo("Next: run `ctxcert token create`.")
        else:
            click.echo("Next: start `ctxcert aggregator run`, then `ctxcert token create`.")


def _print_undone(undone: list[AuditEntry] | None, state_dir: Path) -> None:
    """Print what was decided after the backup, and what to do about each. None says that it is not known."""
    if undone is None:
        say(f"What was decided after the backup is unknown, since {state_dir} has no decisions-*.jsonl of this fleet.")
        say("If you have that file, in the old state directory or on another replica, its last lines are the list.")
        say("Nodes that joined after the backup must join again. Remove again any that you removed after it.")
        say("Repeat any later pause, `policy apply` and `certs rotate-key --compromised` now.")
        return
    if not undone:
        say("No later join, pause, removal, revocation, policy or rotation is on record.")
        return
    say("These came after the backup, and are undone. Start the aggregator, and redo them in this order:")
    for entry in undone:
        say(f"  {format_moment(entry.at)} {entry.actor}: {entry.action} {entry.node} {entry.detail}".rstrip())
        if redo := _REDO.get(entry.action):
            say(f"    Redo: {redo.format(node=entry.node)}")


def _prepare_config(config: Path, address: str | None) -> AggregatorConfig:
    """Load the config file, writing it first if there is none. It must agree with the address, if one was given."""
    if address:
        try:
            address = dialled_address(address)
        except ValueError as error:
            raise ConfigError(f"--address: {error}") from None
    if not os.path.lexists(config):
        if not address:
            raise ConfigError(f"{config} does not exist yet", "pass --address with the name that agents will dial")
        write_config(config, f'# The other keys are in docs/reference/config.md.\naddress = "{address}"\n')
    settings = load_toml(config, AggregatorConfig)
    if address and address != settings.address:
        raise ConfigError(f"{config} has the address {settings.address}", "change it there, or leave --address out")
    return settings


def backup(file: Path, config: Path, state_dir: Path) -> None:
    database = None
    if not resolve(state_dir).has_store and os.path.lexists(config):
        database = load_toml(config, AggregatorConfig).database
    admin.back_up(state_dir, file, admin.act_of(user_name()), database)
    click.echo(f"Wrote {file}. It holds the authority's key, so keep it as you would a password.")


def move_store(config: Path, state_dir: Path) -> None:
    database = load_toml(config, AggregatorConfig).database
    if not database:
        raise ConfigError(f"{config} has no `database`", "set it to the URL of an empty PostgreSQL database")
    act = admin.act_of(user_name())
    become_owner(state_dir)
    counts = admin.move_store(state_dir, database, act)
    click.echo(f"Moved {counts['records']} records, {counts['samples']} samples and {counts['nodes']} nodes.")
    click.echo(f"Every row was read back and compared. The old store is kept as {state_dir / MOVED_FILE}.")
