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
    """Install, join and run the service that measures one host for a fleet."""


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
@click.option(
    "--name", default=socket.gethostname, help="The node's name, unless the token has one. [default: the host name]"
)
@click.option(
    "--url",
    "urls",
    multiple=True,
    metavar="URL",
    help="The address of a model server, for a new config file. It can be repeated. [default: search this host]",
)
@config_option("agent")
@state_option("agent")
def join(**options: Any) -> None:
    """Join this host to a fleet, and list the models that it serves.

    TOKEN comes from `ctxcert token create`. Give `-` to read it from stdin.
    """
    start_afterwards("agent", options["config"], options["state_dir"])
    run_action("ctxcert_cli.actions.agent.join:join", options)


@agent.command(epilog="Example: ctxcert agent run")
@config_option("agent")
@state_option("agent")
def run(**options: Any) -> None:
    """Run the agent in the foreground. It reports this host's models, and measures them when it is asked to."""
    restart_as_agent_user(options["state_dir"])  # first, so that the libraries are not imported twice
    run_action("ctxcert_cli.actions.agent.run:run", options, save_memory=True)
