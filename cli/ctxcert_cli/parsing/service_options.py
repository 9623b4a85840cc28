"""The options that say where a service, `agent` or `aggregator`, keeps its files."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ctxcert_cli.connect.paths import service_config, service_state_dir
from ctxcert_cli.parsing.values import ANY_FILE, ANY_FOLDER

Command = TypeVar("Command", bound=Callable[..., Any])


def config_option(service: str) -> Callable[[Command], Command]:
    return click.option(
        "--config",
        type=ANY_FILE,
        default=lambda: service_config(service),
        help=f"The config file. [default: /etc/ctxcert/{service}.toml, or the same under ~/.config]",
    )


def state_option(service: str) -> Callable[[Command], Command]:
    return click.option(
        "--state-dir",
        type=ANY_FOLDER,
        default=lambda: service_state_dir(service),
        help=f"The state directory. [default: /var/lib/ctxcert-{service}, or ~/.local/state/ctxcert/{service}]",
    )
