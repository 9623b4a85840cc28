"""The options and help of `ctxcert certify`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.connect.paths import default_state_dir
from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.values import ANY_FILE, DURATION, EXISTING_FILE, TOKEN_LIST, TOKENS, USER_LIST
from ctxcert_cli.terminal.typed import RememberingCommand

# For completion, which cannot wait for the module that defines the profiles.
PROFILE_NAMES = ("interactive", "agentic", "background", "coding")


def _complete_backend(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from ctxcert_agent.backends.registry import BACKENDS  # it loads every backend, which help must not wait for

    return [name for name in BACKENDS if name.startswith(typed)]


def _complete_profile(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in PROFILE_NAMES if name.startswith(typed)]


@click.command(
    cls=RememberingCommand,
    epilog="""\b
Examples:
  ctxcert certify --demo --report report.html
  ctxcert certify --url http://127.0.0.1:8080 --profile interactive --require 16k

Exit status: 0 a tier passed, 1 none did, 2 wrong usage or config, 3 could not measure.""",
)
@click.option("--demo", is_flag=True, help="Download a small model and certify it on a built-in engine.")
@click.option(
    "--url",
    metavar="URL",
    help="The model server's address, or the path of modeld's lease file. [default: found at the usual addresses]",
)
@click.option(
    "--backend",
    metavar="KIND",
    shell_complete=_complete_backend,
    help="The kind of server, such as llama-server, ollama, vllm, sglang, modeld or openai. [default: detected]",
)
@click.option("--model", metavar="NAME", help="The model to measure. It is needed when the server has several.")
@click.option("--contenox", type=click.Path(readable=False), help="The contenox program. [default: the first on PATH]")
@click.option(
    "--raw", is_flag=True, help="Measure the server without contenox. The result is then provisional, not certified."
)
@click.option("--api-key-env", metavar="NAME", help="The environment variable that holds the server's API key.")
@click.option("--api-key-file", type=EXISTING_FILE, help="The file that holds the server's API key.")
@click.option("--chain", type=EXISTING_FILE, help="Use your own contenox chain instead of the built-in one.")
@click.option(
    "--agent",
    metavar="NAME|FILE",
    help="With the profile `coding`, measure your own contenox agent, or `lean`, instead of the default agent.",
)
@click.option(
    "--context-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Fill the context with the code in this folder instead of generated code.",
)
@click.option("--policy", type=EXISTING_FILE, help="A TOML file that defines profiles of your own.")
@click.option(
    "--profile",
    metavar="NAME",
    shell_complete=_complete_profile,
    help="The workload and time budgets: interactive, agentic, background, coding, or a profile from --policy. "
    "[default: agentic]",
)
@click.option(
    "--tiers",
    type=TOKEN_LIST,
    help="The context sizes to try, such as 4k,8k,16k. [default: the profile's]",
)
@click.option(
    "--refine", is_flag=True, help="Also try sizes between the last tier that passed and the first that failed."
)
@click.option(
    "--users",
    type=USER_LIST,
    help="How many people are served at once. A list such as 1,2,4 measures each number and prints a table.",
)
@click.option(
    "--level",
    type=click.Choice(["quick", "full"]),
    help="`quick` is a short test with a provisional result. `full` can certify. [default: full]",
)
@click.option(
    "--pause", type=DURATION, help="At level `full`, also time the first turn after a pause this long, such as 11m."
)
@click.option("--require", type=TOKENS, help="Exit with 0 only if this context size or a larger one passed.")
@click.option("--require-certified", is_flag=True, help="Exit with 0 only if the result is certified, not provisional.")
@click.option("--dry-run", is_flag=True, help="Print the plan and its likely time, and measure nothing.")
@click.option("--max-time", type=DURATION, help="Stop after this long, such as 30m, and give the best result so far.")
@click.option(
    "--fact",
    "facts",
    multiple=True,
    metavar="NAME=VALUE",
    help="State a fact about the model or the machine that ctxcert cannot read. It can be repeated.",
)
@click.option("--catalogue", type=EXISTING_FILE, help="A TOML file that adds to or corrects the device catalogue.")
@click.option("--fresh", is_flag=True, help="Measure everything again, ignoring stored samples.")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_state_dir,
    help="Where samples and records are kept. [default: ctxcert under $XDG_STATE_HOME or ~/.local/state]",
)
@click.option("--report", type=ANY_FILE, help="Also write a report with charts: FILE.html, or .md, .csv or .json.")
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print only JSON on stdout: the record or plan, or a list of them for several --users.",
)
def certify(**options: Any) -> None:
    """Measure one model on this machine, and say how much context it really serves.

    It sends ever larger prompts through contenox to a model server that is already running. Each size is called a tier.
    The last line gives the largest tier that was fast enough and correct, and says what stopped the next one.
    """
    run_action("ctxcert_cli.actions.certify:certify", options)
