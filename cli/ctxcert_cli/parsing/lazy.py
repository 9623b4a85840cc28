"""Importing a command only when it is named, and its action only when it runs."""

import gc
import importlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import click
from click.shell_completion import CompletionItem


def run_action(path: str, options: Mapping[str, Any], *, save_memory: bool = False) -> None:
    """Import the function at `module:function`, and call it with a command's options.

    `save_memory` is for a process that stays: it starts a little later, and keeps no garbage from its imports.
    """
    name, function = path.split(":")
    module = importlib.import_module(name) if save_memory else _import_quickly(name)
    action = getattr(module, function)
    action(**options)


def _import_quickly(name: str) -> ModuleType:
    """Import a module without collecting garbage. Imports make few objects that die, and scanning the rest is slow."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class _LazyCommands(Mapping[str, click.Command]):
    """Commands by name. Looking one up imports its module; listing the names imports nothing."""

    def __init__(self, package: str, names: list[str]) -> None:
        self._package = package
        self._names = names

    def __getitem__(self, name: str) -> click.Command:
        if name not in self._names:
            raise KeyError(name)
        command: click.Command = getattr(importlib.import_module(f"{self._package}.{name}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class LazyGroup(click.Group):
    """A group that lists and completes its commands from their one-line summaries, without importing them."""

    def __init__(self, *, package: str, summaries: Mapping[str, str], **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands(package, list(summaries))  # type: ignore[assignment]  # nothing is ever added
        self._placeholders = [click.Command(name, help=summary) for name, summary in sorted(summaries.items())]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group(commands=self._placeholders).format_commands(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(command.name, help=command.get_short_help_str())
            for command in self._placeholders
            if str(command.name).startswith(incomplete)
        ]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return commands + options
