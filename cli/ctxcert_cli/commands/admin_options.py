"""The options that the admin commands share."""

import os
import re
from pathlib import Path

import click

from ctxcert.system.state import ADMIN_SOCKET
from ctxcert_cli.connect.paths import Command, login_dir, state_of

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip().lower(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not a duration; write it as 90s, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2]]


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key, value


DURATION = click.types.FuncParamType(_duration)
DURATION.name = "duration"
NUMBER = click.IntRange(1, 2**32 - 1)


def _own_labels(_: click.Context, __: click.Parameter, pairs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    if len(dict(pairs)) < len(set(pairs)):
        raise click.BadParameter("a node has one value for each label, so give each key once")
    return dict(pairs)


def nearest_way_in() -> Path:
    here = state_of("aggregator")
    return login_dir() if not os.path.lexists(here / ADMIN_SOCKET) and os.path.lexists(login_dir()) else here


def admin_options(command: Command) -> Command:
    command = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")(command)
    return click.option(
        "--state-dir",
        type=click.Path(file_okay=False, readable=False, path_type=Path),
        default=nearest_way_in,
        help="The aggregator's state directory, or one that `ctxcert login` filled. [default: whichever is here]",
    )(command)


def selector_options(command: Command) -> Command:
    for option in (
        click.option("--model", "models", multiple=True, metavar="PATTERN", help="Only these models."),
        click.option(
            "--label",
            "labels",
            multiple=True,
            type=_label,
            callback=_own_labels,
            metavar="KEY=VALUE",
            help="Only nodes with this label.",
        ),
        click.option("--node", "nodes", multiple=True, metavar="PATTERN", help="Only these nodes."),
    ):
        command = option(command)
    return command
