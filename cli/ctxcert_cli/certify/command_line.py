"""The command that the user typed, with some options changed, as a line that can be pasted into a shell."""

import shlex
import shutil
import sys
from collections.abc import Collection, Mapping

import click

from ctxcert.text.printable import printable
from ctxcert_cli.terminal.typed import typed_options


def command_with(changes: Mapping[str, str | bool], without: Collection[str] = ()) -> str:
    """Return the running command with these options set, and without those. True sets an option that has no value."""
    context = click.get_current_context()
    words = [_program(), str(context.info_name)]
    kept = [(option, value) for option, value in typed_options(context) if option not in {*changes, *without}]
    for option, value in [*kept, *changes.items()]:
        words.append(option)
        if isinstance(value, str):
            words.append(value)
    return printable(shlex.join(words))


def given_options() -> set[str]:
    """Return the options that the running command was given, such as `--url`."""
    return {option for option, _ in typed_options(click.get_current_context())}


def _program() -> str:
    """Return this program's bare name if PATH leads to it, and otherwise the path that it was started by."""
    return "ctxcert" if shutil.which("ctxcert") == sys.argv[0] else sys.argv[0]
