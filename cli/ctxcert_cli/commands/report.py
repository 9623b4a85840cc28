"""`ctxcert report` and `ctxcert compare`: why a cell got what it got."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ctxcert.errors import ConfigError
from ctxcert_cli.terminal import output

if TYPE_CHECKING:
    from ctxcert_aggregator.report.comparison import Comparison

OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)

_SOURCES = """\b
A record is one of:
  latest, previous  the last from `certify`, and that model's one before it
  NUMBER            one of `certify`'s, or a certificate in a fleet
                    (where both exist, local:NUMBER or fleet:NUMBER)
  FILE, -           the JSON from `certify --json` or `certs show --json`"""

_state_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="That of `certify`, of the aggregator or of `ctxcert login`. [default: whichever is here]",
)


@click.command(
    epilog=f"""{_SOURCES}

\b
Examples:
  ctxcert report --output report.html
  ctxcert report fleet:42 --format md
  ctxcert report record.json --output tiers.csv"""
)
@click.argument("source", metavar="[RECORD]", default="latest", type=click.Path(allow_dash=True, readable=False))
@click.option("-o", "--output", "path", type=OUTPUT_FILE, help="The file to write. [default: stdout]")
@click.option("--format", "form", type=click.Choice(output.FORMAT_NAMES), help="[default: by suffix, else html]")
@click.option("--list", "only_list", is_flag=True, help="List the records that `certify` has issued.")
@_state_option
def report(source: str, path: Path | None, form: str | None, only_list: bool, state_dir: Path | None) -> None:
    """Write a record up with its charts, as one HTML file that works offline; or as Markdown, CSV or JSON.

    On a terminal, HTML goes to ctxcert-NUMBER.html unless --output names a file.
    """
    from ctxcert_aggregator.report.formats import FORMATS
    from ctxcert_cli.connect import sources

    if only_list:
        if path or form or source != "latest":
            raise ConfigError("--list takes no record, --output or --format")
        _list(state_dir)
        return
    finding, form = sources.find(source, state_dir), form or output.format_of(path)
    if not path and form == "html" and sys.stdout.isatty():
        path = Path(f"ctxcert-{finding.record.sequence}.html")
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists; name the file to write with --output")
    text = FORMATS[form][0](finding)
    if path and str(path) != "-":
        _write(path, text, finding.verdict, source)
    else:
        click.echo(text.encode(), nl=False)


def _write(path: Path, text: str, verdict: str, *read: str) -> None:
    from ctxcert_aggregator.report.text import printable

    if any(os.path.realpath(path) == os.path.realpath(source) for source in read):
        raise ConfigError(f"{path} is the record itself; write to another file")
    output.write(path, text)
    click.echo(printable(f"Wrote {path}. {verdict}".strip()), err=True)


def _list(state_dir: Path | None) -> None:
    from ctxcert.text.times import format_moment
    from ctxcert_aggregator.report.figures import context
    from ctxcert_aggregator.report.view import standing_of
    from ctxcert_cli.connect import sources
    from ctxcert_cli.connect.admin_client import print_table

    rows = [
        (
            *(each.sequence, format_moment(each.issued_at), each.model, each.profile_name),
            context(each.certified_context or each.provisional_context),
            standing_of(each.status, each.certified_context, each.provisional_context),
            each.status_reason,
        )
        for each in sources.stored(state_dir)
    ]
    print_table(("number", "issued", "model", "profile", "gave", "standing", "note"), rows, "")


@click.command(
    epilog=f"""{_SOURCES}

\b
Examples:
  ctxcert compare previous latest
  ctxcert compare fleet:17 fleet:42 --report upgrade.html

Exit status: 0 compared, 1 not comparable, 2 wrong usage, 3 the aggregator cannot be reached."""
)
@click.argument("a", type=click.Path(allow_dash=True, readable=False))
@click.argument("b", type=click.Path(allow_dash=True, readable=False))
@click.option("--report", "path", type=OUTPUT_FILE, help="Also write an HTML file, with both sets of curves.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
@_state_option
def compare(a: str, b: str, path: Path | None, as_json: bool, state_dir: Path | None) -> None:
    """Set two records side by side: two cells, or one before (A) and after (B) an upgrade."""
    from ctxcert_aggregator.report import formats
    from ctxcert_aggregator.report.comparison import Comparison
    from ctxcert_cli.connect import sources

    if path and output.format_of(path) != "html":
        raise ConfigError(f"--report writes HTML, so {path} is a misleading name; --json prints JSON")
    comparison = Comparison(sources.find(a, state_dir), sources.find(b, state_dir))
    if path:
        _write(path, formats.comparison_as_html(comparison), "", a, b)
    if as_json:
        click.echo(formats.comparison_as_json(comparison), nl=False)
    else:
        _print(comparison)
    sys.exit(bool(comparison.obstacles))


def _print(comparison: "Comparison") -> None:
    from ctxcert_cli.connect.admin_client import print_table, say

    for name, side in comparison.sides.items():
        say(f"{name}: record {side.record.sequence}, {side.model} on {side.record.node}: {side.setting}.")
        say(f"   {side.verdict}")
    for table in comparison.tables():
        say("")
        print_table([name for name, _ in table.columns], table.rows, table.note)
        if table.rows and table.note:
            say(table.note)
    say("")
    say(comparison.verdict)
