"""The options and help of `ctxcert hardware`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import catalogue_option


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
@catalogue_option
@click.option(
    "--capture",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also save the raw readings for a bug report, without host names, serial numbers or network addresses.",
)
def hardware(**options: Any) -> None:
    """Show this host's accelerators and processor, with the source of each fact.

    A record names only the devices that its backend uses; this lists them all. It needs no root.

    \b
    Example:
      ctxcert hardware --json
    """
    run_action("ctxcert_cli.actions.hardware:hardware", options)
