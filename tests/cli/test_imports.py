"""What each command loads, which decides its start-up time and the idle agent's memory."""

import ast
import subprocess
import sys
from pathlib import Path

import ctxcert_cli
from ctxcert_cli.main import COMMANDS

HEAVY = {"grpc", "jinja2", "aiohttp", "pydantic", "rich", "prometheus_client", "google", "cryptography", "sqlite3"}


def loaded_by(code):
    """Return the modules that a new process holds after running some code."""
    script = f"import sys\n{code}\nprint('\\n', *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return set(output.splitlines()[-1].split())


def below(package, modules):
    return {name for name in modules if name.startswith(f"{package}.")}


def test_help_and_the_completion_of_a_name_import_no_command():
    loaded = loaded_by("""
import click
from ctxcert_cli.main import cli
cli(["--help"], standalone_mode=False)
assert len(cli.shell_complete(click.Context(cli), "cert")) == 2""")

    assert below("ctxcert_cli.commands", loaded) == set()
    assert loaded & HEAVY == set()


def test_no_commands_help_loads_an_action_or_a_heavy_library():
    loaded = loaded_by("""
from ctxcert_cli.main import cli
for name in cli.commands:
    cli([name, "--help"], standalone_mode=False)""")

    assert len(below("ctxcert_cli.commands", loaded)) == len(COMMANDS)
    assert below("ctxcert_cli.actions", loaded) == set()
    assert loaded & (HEAVY | {"ctxcert_agent"}) == set()


def test_the_agent_loads_neither_the_aggregator_nor_the_libraries_of_other_commands():
    loaded = loaded_by("import ctxcert_cli.main, ctxcert_cli.commands.agent, ctxcert_cli.actions.agent.run")

    only_printable = {"ctxcert_aggregator.report", "ctxcert_aggregator.report.text"}
    assert below("ctxcert_aggregator", loaded) <= only_printable
    assert loaded & {"jinja2", "aiohttp", "sqlite3", "sqlite_utils"} == set()


def test_a_call_on_the_local_socket_loads_neither_the_store_nor_cryptography():
    loaded = loaded_by("import ctxcert_cli.actions.nodes, ctxcert_cli.actions.certs.manage, ctxcert_cli.connect.reader")

    assert loaded & HEAVY == {"grpc", "google"}


def test_pick_on_the_local_store_loads_neither_the_backends_nor_a_config_parser():
    loaded = loaded_by("import ctxcert_cli.actions.pick, ctxcert_aggregator.admin.local_store")

    assert loaded & {"ctxcert_agent", "pydantic", "jinja2", "rich"} == set()


def test_an_import_inside_a_function_has_a_comment_that_says_why():
    lines = []
    for path in Path(ctxcert_cli.__file__).parent.rglob("*.py"):
        lines += imports_inside_functions(path.read_text())

    assert lines
    assert [line for line in lines if "  # " not in line] == []


def imports_inside_functions(source):
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    yield source.splitlines()[node.lineno - 1]
