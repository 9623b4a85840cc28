"""The options and help of `ctxcert settings`."""

from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import reader_options, users_option
from ctxcert_cli.parsing.values import ANY_FOLDER, CHARS_PER_TOKEN


@click.command(
    epilog="""\b
Examples:
  ctxcert settings
  ctxcert settings --model qwen3-8b --profile agentic --write
  ctxcert settings --check

Exit status: 0 done, 1 no certificate or the files differ, 2 wrong usage or a bad file, 3 no service answered."""
)
@click.option("--model", default="", metavar="NAME", help="The model. It is needed when several are certified.")
@click.option("--backend", default="", metavar="KIND", help="Use only certificates for this kind of server.")
@click.option("--profile", default="", metavar="NAME", help="The profile. It is needed when there are several.")
@users_option
@click.option("--write", is_flag=True, help="Edit contenox's files, show the change and keep a backup.")
@click.option("--check", is_flag=True, help="Exit with 1 if contenox's files differ from the settings.")
@click.option("--contenox-home", type=ANY_FOLDER, help="The folder of contenox's files. [default: ~/.contenox]")
@click.option(
    "--chars-per-token",
    type=CHARS_PER_TOKEN,
    help="The fewest characters per token to expect in your text. Chinese may need 0.5. [default: 2]",
)
@reader_options
def settings(**options: Any) -> None:
    """Print, write or check the settings that keep contenox within the certified context."""
    run_action("ctxcert_cli.actions.settings:settings", options)
