"""`ctxcert report`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ctxcert.answers.lifecycle import claim_of
from ctxcert.errors import ConfigError
from ctxcert.text.times import format_moment
from ctxcert_aggregator.report.figures import context
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_aggregator.report.view import standing_of
from ctxcert_cli.connect.records import RecordFinder
from ctxcert_cli.terminal import output
from ctxcert_cli.terminal.printing import print_table

if TYPE_CHECKING:
    from ctxcert_aggregator.admin.local_store import Issued


def report(record: str, path: Path | None, format_name: str | None, only_list: bool, state_dir: Path | None) -> None:
    if only_list:
        if path or format_name or record != "latest":
            raise ConfigError("--list takes no record, --output or --format")
        _print_list(state_dir)
        return
    with RecordFinder(state_dir) as finder:
        view = finder.find(record)
    format_name = format_name or output.format_of(path)
    if not path and format_name == "html" and sys.stdout.isatty():
        path = Path(f"ctxcert-{view.record.sequence}.html")
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists", "name the file to write with --output")
    text = FORMATS[format_name].write(view)
    if path and str(path) != "-":
        output.write_report(path, text, inputs=[record], verdict=view.verdict)
    else:
        click.echo(text.encode(), nl=False)


def _print_list(state_dir: Path | None) -> None:
    with RecordFinder(state_dir) as finder:
        rows = [_row(issued) for issued in finder.issued()]
    print_table(("number", "issued", "model", "profile", "gave", "standing", "note"), rows)


def _row(issued: "Issued") -> tuple[object, ...]:
    return (
        issued.sequence,
        format_moment(issued.issued_at),
        issued.model,
        issued.profile_name,
        context(claim_of(issued)),
        standing_of(issued.status, issued.certified_context, issued.provisional_context),
        issued.status_reason,
    )
