"""The options that the admin commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ctxcert_cli.connect.state_dirs import default_admin_dir
from ctxcert_cli.parsing.values import ANY_FOLDER

Command = TypeVar("Command", bound=Callable[..., Any])


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key, value


def _collect_labels(
    _context: click.Context, _parameter: click.Parameter, pairs: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    labels = dict(pairs)
    if len(labels) < len(set(pairs)):
        raise click.BadParameter("a node has one value for each label, so give each key once")
    return labels


_state_option = click.option(
    "--state-dir",
    type=ANY_FOLDER,
    default=default_admin_dir,
    help="The aggregator's state directory, or that of `ctxcert login`. [default: the one on this host]",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
_node_option = click.option(
    "--node", "nodes", multiple=True, metavar="PATTERN", help="Only nodes whose name matches, such as 'gpu-*'."
)
_label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    type=_parse_label,
    callback=_collect_labels,
    metavar="KEY=VALUE",
    help="Only nodes with this label.",
)
_model_option = click.option(
    "--model", "models", multiple=True, metavar="PATTERN", help="Only models whose name matches, such as 'qwen*'."
)


def admin_options(command: Command) -> Command:
    """Add --state-dir and --json to a command."""
    return _state_option(_json_option(command))


def selector_options(command: Command) -> Command:
    """Add --node, --label and --model to a command."""
    return _node_option(_label_option(_model_option(command)))
