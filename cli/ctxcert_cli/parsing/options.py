"""The options that `fit` shares with `hardware`, and `report` with `compare`."""

from pathlib import Path

import click

from ctxcert_cli.parsing.values import ANY_FOLDER

catalogue_option = click.option(
    "--catalogue",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A TOML file of devices that extends or overrides the built-in catalogue.",
)

RECORD_HELP = """\b
A record is one of:
  latest, previous  the last from `certify`, and that model's one before it
  NUMBER            one of `certify`'s, or a certificate in a fleet
                    (where both exist, local:NUMBER or fleet:NUMBER)
  FILE, -           the JSON from `certify --json` or `certs show --json`"""

records_option = click.option(
    "--state-dir",
    type=ANY_FOLDER,
    help="That of `certify`, of the aggregator or of `ctxcert login`. [default: whichever is here]",
)
