"""The options and help of `ctxcert compare`."""

from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import RECORD_HELP, records_option
from ctxcert_cli.parsing.values import ANY_FILE, PERCENT, RECORD


@click.command(
    epilog=f"""{RECORD_HELP}

\b
Examples:
  ctxcert compare previous latest
  ctxcert compare fleet:17 fleet:42 --report upgrade.html
  ctxcert compare before.json latest --fail-on-regression --tolerance 10%
  ctxcert compare f16.json q8_0.json q4_0.json

Exit status: 0 compared, 1 not comparable or --fail-on-regression did not pass, 2 wrong usage,
3 the aggregator cannot be reached."""
)
@click.argument("a", type=RECORD)
@click.argument("b", type=RECORD)
@click.argument("more", type=RECORD, nargs=-1)
@click.option(
    "--fail-on-regression",
    is_flag=True,
    help="Exit with 1 if a record has regressed from A, or if the records are not enough to decide.",
)
@click.option(
    "--tolerance",
    type=PERCENT,
    help="How much a time or a size may rise before it counts as a regression. [default: 10%]",
)
@click.option("--report", "path", type=ANY_FILE, help="Also write an HTML file, with each record's curves.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
@records_option
def compare(**options: Any) -> None:
    """Compare records, and say what is better or worse than in the first one (A)."""
    run_action("ctxcert_cli.actions.compare:compare", options)
