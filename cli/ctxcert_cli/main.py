"""The entry point, and the table of commands."""

import io
import os
import sys

import click

from ctxcert import __version__
from ctxcert.errors import ConfigError, ExpectedError
from ctxcert.text.printable import printable
from ctxcert_cli.parsing.lazy import LazyGroup

# Each command with the first sentence of its help. The command NAME is `ctxcert_cli.commands.NAME.NAME`.
COMMANDS = {
    "agent": "Install, join and run the service that measures one host for a fleet.",
    "aggregator": "Set up, run and back up the service that schedules a fleet's runs and issues its certificates.",
    "audit": "Show who joined, what was issued and revoked, and what admins did.",
    "certify": "Measure one model on this machine, and say how much context it really serves.",
    "certs": "List, show, export, verify and revoke certificates, and manage their signing keys.",
    "compare": "Compare records, and say what is better or worse than in the first one (A).",
    "completion": "Print the script that completes commands and options in a shell.",
    "doctor": "Check this host's agent: config, devices, contenox, backends, aggregator, TLS and clock.",
    "fit": "Estimate the memory that MODEL needs at each context size, and its best possible decode speed.",
    "hardware": "Show this host's accelerators and processor, with the source of each fact.",
    "login": "Join a fleet as an admin or a reader, to work from another host.",
    "nodes": "List, pause, resume and remove the members of a fleet.",
    "pick": "List the models that are certified for a context, here or in the fleet, best first.",
    "policy": "Show, check and apply a fleet's profiles, which set the workload and the time budgets.",
    "recertify": "Measure models in a fleet again.",
    "report": "Write a report of a record: one HTML file with charts, or Markdown, CSV or JSON.",
    "settings": "Print, write or check the settings that keep contenox within the certified context.",
    "token": "Create, list and revoke the tokens with which hosts, readers and admins join a fleet.",
}


@click.group(
    cls=LazyGroup,
    package="ctxcert_cli.commands",
    summaries=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: ctxcert certify --demo --report report.html",
)
@click.version_option(__version__, prog_name="ctxcert")
def cli() -> None:
    """Find out how much context this machine really serves with a model: fast enough and correctly."""


def main() -> None:
    """Run the command line, and turn an expected error into a message and an exit status."""
    # grpcio reads these when it is imported. Its fork handlers can kill a child process before it starts.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # print the result even if the locale cannot encode a name in it
    try:
        cli()
    except UnicodeEncodeError as error:
        if error.object not in "".join(sys.argv):
            raise
        click.echo(f"ctxcert: the argument {error.object!a} is not valid UTF-8", err=True)
        sys.exit(ConfigError.exit_status)
    except ExpectedError as error:
        # The text may quote another program. Further lines are indented, so that none looks like a message of ours.
        lines = [printable(line) for line in str(error).split("\n")]
        click.echo("ctxcert: " + "\n  ".join(lines), err=True)
        sys.exit(error.exit_status)
