"""`ctxcert certs export`."""

from pathlib import Path

import click

from ctxcert.v1.admin_service_pb2 import ExportCertificateRequest
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert_aggregator.admin import bundles
from ctxcert_cli.connect import admin_client
from ctxcert_cli.connect.reader import open_local_store
from ctxcert_cli.connect.state_dirs import Kind, default_reader_dir, resolve
from ctxcert_cli.terminal.output import write


def export(number: int, output: Path | None, state_dir: Path | None) -> None:
    bundle = _fetch(number, state_dir or default_reader_dir(with_agents=False))
    text = bundles.as_text(bundle)
    if output is None:
        click.echo(text, nl=False)
        return
    write(output, text)
    click.echo(f"Wrote {output}. `ctxcert certs keys` prints the keys that check it.", err=True)


def _fetch(number: int, state_dir: Path) -> Bundle:
    if Kind.LOCAL_STORE in resolve(state_dir).kinds:
        with open_local_store(state_dir) as store:
            return store.export(number)
    return admin_client.ask(state_dir, "ExportCertificate", ExportCertificateRequest(sequence=number), Bundle)
