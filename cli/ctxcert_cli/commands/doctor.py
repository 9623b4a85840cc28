"""The options and help of `ctxcert doctor`."""

from typing import Any

import click

from ctxcert_cli.connect.owner import restart_as_agent_user
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.service_options import config_option, state_option


@click.command(epilog="Example: sudo ctxcert doctor\n\nExit status: 0 no problem was found, 1 a problem was found.")
@config_option("agent")
@state_option("agent")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(**options: Any) -> None:
    """Check this host's agent: config, devices, contenox, backends, aggregator, TLS and clock."""
    restart_as_agent_user(options["state_dir"])  # first, so that the libraries are not imported twice
    run_action("ctxcert_cli.actions.doctor:doctor", options)
