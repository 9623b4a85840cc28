"""The options and help of `ctxcert agent`."""

import socket
from typing import Any

import click

from ctxcert_cli.connect.owner import restart_as_agent_user
from ctxcert_cli.parsing.install_options import dry_run_option, purge_option, root_option
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.service_options import config_option, state_option
from ctxcert_cli.services.first_start import start_afterwards


@click.group(epilog="Example: ctxcert agent join ctxcert://...")
def agent() -> None:
    """The service that measures one host for a fleet."""


@agent.command(epilog="Example: sudo ctxcert agent install")
@dry_run_option
@root_option
def install(**options: Any) -> None:
    """Set up the agent's user, folders and systemd service, or bring them up to date. `join` then starts it."""
    run_action("ctxcert_cli.actions.install:install", options | {"kind": "agent"})


@agent.command(epilog="Example: sudo ctxcert agent uninstall")
@purge_option
@dry_run_option
@root_option
def uninstall(**options: Any) -> None:
    """Stop and remove the agent's systemd service. Its state, config and user are kept."""
    run_action("ctxcert_cli.actions.install:uninstall", options | {"kind": "agent"})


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
def join(**options: Any) -> None:
    """Trade TOKEN (- reads it from stdin) for this host's identity, and list the cells found."""
    start_afterwards("agent", options["config"], options["state_dir"])
    run_action("ctxcert_cli.actions.agent.join:join", options)


@agent.command(epilog="Example: ctxcert agent run")
@config_option("agent")
@state_option("agent")
def run(**options: Any) -> None:
    """Report this host's cells and measure them when asked, until stopped."""
    restart_as_agent_user(options["state_dir"])  # first, so that the libraries are not imported twice
    run_action("ctxcert_cli.actions.agent.run:run", options, save_memory=True)
