"""The options that `fit` shares with `hardware`, `report` with `compare`, and `pick` with `settings`."""

from collections.abc import Callable
from pathlib import Path

import click

from ctxcert_cli.parsing.values import ANY_FILE, ANY_FOLDER, EXISTING_FILE, NUMBER

catalogue_option = click.option(
    "--catalogue",
    type=click.Path(path_type=Path),
    metavar="FILE",
    is_eager=True,  # `fit --list-devices` reads it
    help="A TOML file of devices that extends or overrides the built-in catalogue.",
)

RECORD_HELP = """\b
A record is one of:
  latest, previous  the last record of `certify`; the same model's record before it
                    (on the same server, if that has one)
  NUMBER            a record of `certify`, or a certificate in a fleet
                    (where both exist, local:NUMBER or fleet:NUMBER)
  FILE, -           the JSON from `certify --json` or `certs show --json`"""

records_option = click.option(
    "--state-dir",
    type=ANY_FOLDER,
    help="The state directory of `certify`, the aggregator or `ctxcert login`. [default: the one on this host]",
)


users_option = click.option(
    "--users",
    type=NUMBER,
    metavar="N",
    default=1,
    show_default=True,
    help="How many people are served at once, each with a context of their own.",
)


def reader_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say whom to ask for certificates, and whom to trust."""
    socket = click.option("--socket", type=ANY_FILE, help="Ask the agent that listens on this socket.")
    state_dir = click.option(
        "--state-dir",
        type=ANY_FOLDER,
        help="The state directory of an agent, an aggregator, a login or `ctxcert certify`. "
        "[default: the first of these on this host]",
    )
    keys = click.option(
        "--keys",
        type=EXISTING_FILE,
        help="Trust only these signing keys. [default: the keys of the agent or aggregator that answers]",
    )
    return socket(state_dir(keys(command)))
