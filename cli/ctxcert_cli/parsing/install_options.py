"""The options that `install` and `uninstall` have for both services."""

from pathlib import Path

import click

dry_run_option = click.option("--dry-run", is_flag=True, help="Print the steps, and change nothing.")
purge_option = click.option(
    "--purge", is_flag=True, help="Also delete the service's state, config and user. This cannot be undone."
)
root_option = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    help="Change the system image in this folder instead of this host. Nothing is started or stopped.",
)
