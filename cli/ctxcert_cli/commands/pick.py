"""The options and help of `ctxcert pick`."""

from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import reader_options, users_option
from ctxcert_cli.parsing.values import DURATION, TOKENS


@click.command(
    epilog="""\b
Examples:
  ctxcert pick --context 32k --profile interactive
  ctxcert pick --context 32k --settings
  ctxcert pick --context 32k --users 4 --node 'gpu-*'

Exit status: 0 a model serves the context, 1 none does, 2 wrong usage, 3 no service answered."""
)
@click.option("--context", "needed", type=TOKENS, help="The context size that you need, such as 32k. [default: any]")
@click.option("--profile", default="", metavar="NAME", help="The profile. It is needed when there are several.")
@users_option
@click.option("--model", default="", metavar="NAME", help="List only this model.")
@click.option("--backend", default="", metavar="KIND", help="List only models on this kind of server.")
@click.option(
    "--node",
    default="",
    metavar="PATTERN",
    help="Ask the aggregator about these nodes. [default: this host, or all nodes when an aggregator answers]",
)
@click.option(
    "--max-age",
    "max_age_s",
    type=DURATION,
    help="Accept only records that the aggregator confirmed within this time, such as 2m. [default: any age]",
)
@click.option("--settings", is_flag=True, help="Print contenox's settings for the best model instead of the list.")
@reader_options
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def pick(**options: Any) -> None:
    """List the models that are certified for a context, here or in the fleet, best first."""
    run_action("ctxcert_cli.actions.pick:pick", options)
