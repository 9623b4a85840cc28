"""`ctxcert agent`: joining a fleet, and serving it."""

import os
import socket
import sys
from pathlib import Path

import click

from ctxcert.errors import ConfigError
from ctxcert_cli.connect.paths import become_owner, config_option, state_option, write_config


@click.group(epilog="Example: ctxcert agent join ctxcert://...")
def agent() -> None:
    """The service that measures one host for a fleet."""


@agent.command(
    epilog="""\b
Examples:
  ctxcert agent join ctxcert://... --url http://127.0.0.1:8080
  ctxcert agent join - < token.txt"""
)
@click.argument("token")
@click.option("--name", default=socket.gethostname, help="The node's name, unless the token has one. [default: host's]")
@click.option("--url", "urls", multiple=True, help="A backend for a new config file. By default one is looked for.")
@config_option("agent")
@state_option("agent")
def join(token: str, name: str, urls: tuple[str, ...], config: Path, state_dir: Path) -> None:
    """Trade TOKEN (- reads it from stdin) for this host's identity, and list the cells found."""
    import asyncio

    from ctxcert.system import state
    from ctxcert.system.service import configure_logs
    from ctxcert.trust import joining
    from ctxcert_agent.config import load_settings
    from ctxcert_agent.uplink.credentials import begin_lineage
    from ctxcert_cli.checks import host, starter

    configure_logs("critical")
    if token != "-":
        joining.parse_join_string(token)
    if not os.path.lexists(config):
        write_config(config, starter.agent_config(urls))
    settings = load_settings(config, state_dir)
    named = {source.target.url for source in settings.sources}
    if missing := [url for url in starter.normal_urls(urls) if url not in named]:
        raise ConfigError(f"{config} exists and does not name {missing[0]}; add it there, and leave --url out")
    become_owner(state_dir, of_agent=True)
    parsed = joining.parse_join_string(sys.stdin.read() if token == "-" else token)
    with state.own(state_dir):
        identity = asyncio.run(joining.join(parsed, name, state_dir, as_agent=True))
        begin_lineage(state_dir)
        click.echo(f"Joined {identity.address} as {identity.name}. Reading the backends in {config}:")
        host.show(asyncio.run(host.cells(settings, config)))
    click.echo("Next: start `ctxcert agent run`.")


@agent.command(epilog="Example: ctxcert agent run")
@config_option("agent")
@state_option("agent")
def run(config: Path, state_dir: Path) -> None:
    """Report this host's cells and measure them when asked, until stopped."""
    become_owner(state_dir, of_agent=True)

    import asyncio

    from ctxcert.system.service import configure_logs
    from ctxcert_agent import daemon
    from ctxcert_cli.terminal.signals import until_signalled

    configure_logs("info")
    asyncio.run(until_signalled(daemon.run(config, state_dir)))
