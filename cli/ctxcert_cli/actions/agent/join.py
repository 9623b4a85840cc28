"""`ctxcert agent join`."""

import asyncio
import os
from pathlib import Path

import click

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.system import state
from ctxcert.system.service import configure_logs
from ctxcert.text.files import read_stdin
from ctxcert.trust import joining
from ctxcert_agent.backends.registry import server_root
from ctxcert_agent.config import Settings, load_settings
from ctxcert_agent.uplink.credentials import begin_lineage
from ctxcert_cli.actions.agent.first_config import first_config
from ctxcert_cli.checks.host import check_cells
from ctxcert_cli.checks.results import print_results
from ctxcert_cli.connect.owner import become_owner, restart_as_agent_user
from ctxcert_cli.services.first_start import is_installed_for
from ctxcert_cli.terminal.output import write_config


def join(token: str, name: str, urls: tuple[str, ...], config: Path, state_dir: Path) -> None:
    configure_logs("critical")
    if token != "-":
        joining.parse_join_string(token)  # refuse a bad token before any file is written
    settings = _prepare_config(config, urls, state_dir)
    restart_as_agent_user(state_dir)
    become_owner(state_dir)
    if token == "-":  # only after the restart, since stdin can be read once
        token = read_stdin(limits.SETTINGS_FILE_BYTES).decode(errors="replace")
    join_string = joining.parse_join_string(token)
    with state.own(state_dir):
        identity = asyncio.run(joining.join(join_string, name, state_dir, as_agent=True))
        begin_lineage(state_dir)
        click.echo(f"Joined {identity.address} as {identity.name}. Reading the backends in {config}:")
        print_results(asyncio.run(check_cells(settings, config)))
    if not is_installed_for("agent", config, state_dir):
        click.echo("Next: start `ctxcert agent run`.")


def _prepare_config(config: Path, urls: tuple[str, ...], state_dir: Path) -> Settings:
    """Load the config file, writing it first if there is none. It must name every URL that was given."""
    if not os.path.lexists(config):
        write_config(config, first_config(_normalised(urls)))
    settings = load_settings(config, state_dir)
    configured = {source.target.url for source in settings.sources}
    for url in _normalised(urls):
        if url not in configured:
            raise ConfigError(f"{config} exists and does not name {url}", "add it there, and leave --url out")
    return settings


def _normalised(urls: tuple[str, ...]) -> list[str]:
    """Return the URLs as the config spells them, each once."""
    return list(dict.fromkeys(server_root(url) for url in urls))
