"""Starting an installed service as soon as `join` or `init` has given it what it lacked."""

import os
import sys
from pathlib import Path

import click

from ctxcert_cli.services.service import Service


def is_installed_for(kind: str, config: Path, state_dir: Path) -> bool:
    """Return whether systemd runs a service on just these files."""
    service = Service(kind)
    if (config, state_dir) != (service.config, service.state_dir):
        return False
    return service.is_enabled and service.has_systemd


def start_afterwards(kind: str, config: Path, state_dir: Path) -> None:
    """Start the installed service, if there is one, once the rest of this command has succeeded.

    The command gives up root for good, and only root may start a service. So the command goes on in a child process,
    and this process waits for it. Call this before any thread is started.
    """
    if os.geteuid() != 0 or not is_installed_for(kind, config, state_dir):
        return
    child = os.fork()
    if child == 0:
        return
    _, ending = os.waitpid(child, 0)
    status = os.waitstatus_to_exitcode(ending)
    if status < 0:
        sys.exit(128 - status)  # as a shell reports a signal
    if status > 0:
        sys.exit(status)
    service = Service(kind)
    service.start()
    click.echo(f"{service.name} is running.")
    sys.exit(0)
