"""The result of one check, and printing a list of them."""

import os
from dataclasses import dataclass

import click

from ctxcert.text.printable import printable

OK = "ok"
WARNING = "warning"
PROBLEM = "problem"
_COLOURS = {OK: "green", WARNING: "yellow", PROBLEM: "red"}


@dataclass(frozen=True)
class CheckResult:
    """One line of `doctor`. The names are the keys of --json."""

    topic: str
    level: str
    text: str
    fix: str = ""


def ok(topic: str, text: str) -> CheckResult:
    return CheckResult(topic, OK, text)


def warning(topic: str, text: str, fix: str) -> CheckResult:
    return CheckResult(topic, WARNING, text, fix)


def problem(topic: str, text: str, fix: str) -> CheckResult:
    return CheckResult(topic, PROBLEM, text, fix)


def print_results(results: list[CheckResult]) -> None:
    for result in results:
        level = f"{result.level:8}"
        if not os.environ.get("NO_COLOR"):
            level = click.style(level, fg=_COLOURS[result.level])
        click.echo(f"{level} {result.topic:10} {printable(result.text)}")
        if result.fix:
            click.echo(f"{'':20}Fix: {printable(result.fix)}")
