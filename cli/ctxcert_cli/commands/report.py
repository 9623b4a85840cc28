"""The options and help of `ctxcert report`."""

from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import RECORD_HELP, records_option
from ctxcert_cli.parsing.values import ANY_FILE, RECORD
from ctxcert_cli.terminal.output import FORMAT_NAMES


@click.command(
    epilog=f"""{RECORD_HELP}

\b
Examples:
  ctxcert report --output report.html
  ctxcert report fleet:42 --format md
  ctxcert report record.json --output tiers.csv"""
)
@click.argument("record", metavar="[RECORD]", default="latest", type=RECORD)
@click.option("-o", "--output", "path", type=ANY_FILE, help="The file to write. [default: stdout]")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(FORMAT_NAMES),
    help="The report's format. [default: from the file's suffix, or html]",
)
@click.option("--list", "only_list", is_flag=True, help="List the records that `certify` has issued.")
@records_option
def report(**options: Any) -> None:
    """Write a report of a record: one HTML file with charts, or Markdown, CSV or JSON.

    On a terminal, HTML goes to ctxcert-NUMBER.html unless --output names a file.
    """
    run_action("ctxcert_cli.actions.report:report", options)
