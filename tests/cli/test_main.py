"""The table of commands, help, and how errors end the program."""

import importlib
import inspect
import pkgutil
import re
import shlex

import click
import pytest
from click.testing import CliRunner

import ctxcert_cli.commands
from ctxcert.errors import CannotMeasure
from ctxcert_cli import main
from ctxcert_cli.certify.request import Options
from tests.support.command import ctxcert
from tests.support.simulated_records import HOSTILE
from tests.test_docs import commands

ALL_COMMANDS = dict(commands(main.cli, "ctxcert"))
WITH_ACTION = [
    name
    for name, command in ALL_COMMANDS.items()
    if not isinstance(command, click.Group) and name != "ctxcert completion"
]


def test_the_table_has_every_module_of_commands():
    assert set(main.COMMANDS) == {module.name for module in pkgutil.iter_modules(ctxcert_cli.commands.__path__)}


@pytest.mark.parametrize("name", main.COMMANDS)
def test_the_tables_help_is_the_commands_own(name):
    command = main.cli.commands[name]

    assert (command.name, command.get_short_help_str(limit=500)) == (name, main.COMMANDS[name])


def test_a_mistyped_command_gets_a_suggestion():
    result = CliRunner().invoke(main.cli, ["nodez"])

    assert result.exit_code == 2
    assert "No such command 'nodez'. Did you mean 'nodes'?" in result.stderr


@pytest.mark.parametrize("name", WITH_ACTION)
def test_every_action_takes_exactly_its_commands_options(name, monkeypatch, tmp_path):
    """Actions are named in strings, which mypy cannot check."""
    command = ALL_COMMANDS[name]
    calls = []
    monkeypatch.setattr(f"{command.callback.__module__}.run_action", lambda *given, **_: calls.append(given))
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    command.callback(state_dir=tmp_path, config=tmp_path)

    [(path, options)] = calls
    added = set(options) - {"state_dir", "config"}
    module, function = path.split(":")
    action = getattr(importlib.import_module(module), function)

    assert function == command.callback.__name__
    receiver = Options if name == "ctxcert certify" else action
    declared = {each.name for each in command.params if each.expose_value}
    assert set(inspect.signature(receiver).parameters) == declared | added


@pytest.mark.parametrize("name", ALL_COMMANDS)
def test_every_commands_help_has_an_example_that_parses(name):
    text = CliRunner().invoke(main.cli, [*name.split()[1:], "--help"], terminal_width=500, max_content_width=500).stdout
    examples = re.findall(r"\bctxcert [^\n<>|]*", text.partition("Example")[2])

    assert any(example.startswith(name) for example in examples)
    for example in examples:
        command = main.cli
        words = shlex.split(example, comments=True)[1:]
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        # A command keeps the help flags of its first context, so this one needs the root's settings.
        context = click.Context(command, **main.cli.context_settings)
        _options, left_over, _order = command.make_parser(context).parse_args(words)
        assert left_over == []


def test_an_error_that_quotes_another_program_stays_text(capsys, monkeypatch):
    def fail():
        raise CannotMeasure(f"the backend said: {HOSTILE}")

    monkeypatch.setattr(main, "cli", fail)
    with pytest.raises(SystemExit, match="3"):
        main.main()

    said = capsys.readouterr().err
    assert "?[2J?1m" in said
    assert [line for line in said.splitlines()[1:] if not line.startswith("  ")] == []


def test_an_argument_that_is_not_text_is_named(tmp_path):
    refused = ctxcert("pick", "--model", "\udcff", "--state-dir", tmp_path)

    assert (refused.status, "not valid UTF-8" in refused.stderr) == (2, True)
