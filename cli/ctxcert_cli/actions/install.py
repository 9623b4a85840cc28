"""`install` and `uninstall`, of the agent and of the aggregator."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import click

from ctxcert.errors import ConfigError, ExpectedError
from ctxcert.text.printable import printable
from ctxcert_cli.services.plans import Plan, plan_install, plan_uninstall
from ctxcert_cli.services.service import Service


def install(kind: str, root: Path, dry_run: bool) -> None:
    service = Service(kind, root)
    _carry_out(lambda: plan_install(service), dry_run, f"{service.name} is installed already.")


def uninstall(kind: str, root: Path, dry_run: bool, purge: bool) -> None:
    service = Service(kind, root)
    _carry_out(lambda: plan_uninstall(service, purge), dry_run, f"{service.name} is not installed.")


def _carry_out(make_plan: Callable[[], Plan], dry_run: bool, if_empty: str) -> None:
    """Print each step and, unless this is a dry run, take it."""
    if not shutil.which("systemctl"):
        raise ConfigError("this host has no systemd", "have its own service manager start ctxcert's `run` command")
    if os.geteuid() != 0 and not dry_run:
        raise ConfigError("only root can change a service", "run this with sudo, or see the steps with --dry-run")
    os.umask(0o022)  # whatever root's own is, the service has to get into the folders
    try:
        plan = make_plan()
        if not plan.steps:
            click.echo(f"{if_empty} Nothing was changed.")
        elif dry_run:
            click.echo("This is a dry run, and nothing is changed. The steps would be:")
        for sentence, take in plan.steps:
            click.echo(printable(sentence))
            if not dry_run:
                take()
    except OSError as error:
        problem = f"cannot use {error.filename or 'the disk'}: {error.strerror}"
        raise ExpectedError(problem, "fix that, and run this command again") from None
    for note in plan.notes:
        click.echo(printable(note))
