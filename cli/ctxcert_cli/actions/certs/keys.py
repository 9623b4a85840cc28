"""`ctxcert certs keys`."""

from pathlib import Path

import click

from ctxcert.trust.signing import keys_pem
from ctxcert_cli.connect.reader import open_reader
from ctxcert_cli.connect.state_dirs import default_reader_dir, resolve


def list_keys(state_dir: Path | None) -> None:
    with open_reader(resolve(state_dir or default_reader_dir())) as reader:
        keys = reader.signing_keys()
    click.echo(keys_pem(keys), nl=False)
