"""The entry point. Commands import their libraries when they run, so that `--help` stays quick."""

import io
import os
import sys

import click

from ctxcert import __version__
from ctxcert.errors import ConfigError, ExpectedError
from ctxcert_aggregator.report.text import printable
from ctxcert_cli.commands import access, agent, aggregator, certs, doctor, nodes, work
from ctxcert_cli.commands.certify import certify
from ctxcert_cli.commands.completion import completion
from ctxcert_cli.commands.fit import fit
from ctxcert_cli.commands.hardware import hardware
from ctxcert_cli.commands.pick import pick
from ctxcert_cli.commands.report import compare, report

_ONE_HOST = [certify, report, compare, pick, hardware, fit, completion]
_SERVICES = [aggregator.aggregator, agent.agent, doctor.doctor]
_ADMIN = [access.token, access.login, access.audit, nodes.nodes, certs.certs, work.policy, work.recertify]


@click.group(
    commands=[*_ONE_HOST, *_SERVICES, *_ADMIN],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: ctxcert certify --demo --report report.html",
)
@click.version_option(__version__, prog_name="ctxcert")
def cli() -> None:
    """Find out how much context this machine really serves with a model: fast enough and correctly."""


def main() -> None:
    # Read by grpcio on import. Its fork handlers can kill a child process before it starts.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name that the locale cannot spell must not cost the result
    try:
        cli()
    except UnicodeEncodeError as error:
        if error.object not in "".join(sys.argv):
            raise
        click.echo(f"ctxcert: the argument {error.object!a} is not valid UTF-8", err=True)
        sys.exit(ConfigError.exit_status)
    except ExpectedError as error:
        # It may quote another program. Indented, a second line of that cannot pass for one of ours.
        click.echo("ctxcert: " + "\n  ".join(map(printable, str(error).split("\n"))), err=True)
        sys.exit(error.exit_status)
