"""The options and help of `ctxcert compare`."""

from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import RECORD_HELP, records_option
from ctxcert_cli.parsing.values import ANY_FILE, RECORD


@click.command(
    epilog=f"""{RECORD_HELP}

\b
Examples:
  ctxcert compare previous latest
  ctxcert compare fleet:17 fleet:42 --report upgrade.html

Exit status: 0 compared, 1 not comparable, 2 wrong usage, 3 the aggregator cannot be reached."""
)
@click.argument("a", type=RECORD)
@click.argument("b", type=RECORD)
@click.option("--report", "path", type=ANY_FILE, help="Also write an HTML file, with both sets of curves.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
@records_option
def compare(**options: Any) -> None:
    """Set two records side by side: two cells, or one before (A) and after (B) an upgrade."""
    run_action("ctxcert_cli.actions.compare:compare", options)
