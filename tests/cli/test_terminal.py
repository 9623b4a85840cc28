"""Help, completion and colour."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
import structlog
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from ctxcert.errors import CannotMeasure
from ctxcert.system.service import configure_logs
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_aggregator.policy.profiles import built_in_profiles
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_cli import main
from ctxcert_cli.checks import host
from ctxcert_cli.commands import certify
from ctxcert_cli.terminal import output
from ctxcert_cli.terminal.record import print_record
from tests.support.command import CTXCERT, environment
from tests.support.simulated_records import HOSTILE, record
from tests.support.tools import need
from tests.test_docs import commands

COLOUR = re.compile(r"\x1b\[(\d+;)*(3|4|9|10)\d")


@pytest.mark.parametrize("name", dict(commands(main.cli, "ctxcert")))
def test_every_commands_help_has_an_example_that_parses(name):
    text = CliRunner().invoke(main.cli, [*name.split()[1:], "--help"], terminal_width=500, max_content_width=500).stdout
    examples = re.findall(r"\bctxcert [^\n<>|]*", text.partition("Example")[2])

    assert any(example.startswith(name) for example in examples)
    for example in examples:
        command, words = main.cli, shlex.split(example, comments=True)[1:]
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert command.make_parser(click.Context(command)).parse_args(words)[1] == []


def test_help_and_completion_load_no_heavy_library():
    script = "import sys, ctxcert_cli.main; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert {"grpc", "jinja2", "aiohttp", "pydantic", "rich", "prometheus_client", "google"} & set(loaded) == set()


def test_bash_completes_commands_options_and_values():
    script = """
        eval "$(ctxcert completion bash)"
        for line in "comp" "report --f" "certify --backend o"; do
            COMP_WORDS=(ctxcert $line) COMPREPLY=(); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _ctxcert_completion ctxcert; echo "${COMPREPLY[@]}"
        done"""
    env = environment(PATH=f"{Path(CTXCERT).parent}:{environment()['PATH']}")

    lines = subprocess.check_output([need("bash"), "-c", script], env=env, text=True).splitlines()

    assert lines == ["compare completion", "--format", "ollama openai"]


def test_the_path_of_contenox_is_completed_as_a_file():
    suggested = ShellComplete(main.cli, {}, "ctxcert", "").get_completions(["certify", "--contenox"], "./c")

    assert [each.type for each in suggested] == ["file"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_other_shells_get_their_scripts(shell):
    assert f"_CTXCERT_COMPLETE={shell}_complete" in CliRunner().invoke(main.cli, ["completion", shell]).stdout


def test_the_words_that_are_suggested_are_the_real_ones():
    assert set(certify.BACKEND_NAMES) == set(BACKENDS)
    assert set(certify.PROFILE_NAMES) == set(built_in_profiles())
    assert set(output.FORMAT_NAMES) == set(FORMATS)


@pytest.mark.parametrize(("is_terminal", "no_color"), [(True, ""), (True, "1"), (False, "")])
def test_only_a_terminal_gets_colour_and_only_if_it_wants_it(capsys, monkeypatch, is_terminal, no_color):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)

    for show in (lambda: print_record(record()), lambda: host.show([host.CheckResult("cell", host.OK, "fine")])):
        show()
        text = capsys.readouterr().out
        assert bool(COLOUR.search(text)) == (is_terminal and not no_color)
        assert is_terminal or "\x1b" not in text


def logged(capfd):
    structlog.get_logger().error("refused", model=HOSTILE, models=[HOSTILE], exc_info=ValueError(HOSTILE))
    return capfd.readouterr().err


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_log_on_a_terminal_keeps_hostile_text_as_text(capfd, monkeypatch, own_logs, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure_logs("info")

    text = logged(capfd)

    assert ("\x1b" in text) == (not no_color)
    assert text.count(r"\x1b[2J\x9b1m\x07") == 3
    assert not re.search(r"\x1b\[2J|[\x9b\x07\r\u202e]|^Certified: 999k", text, re.M)


def test_certify_logs_as_the_services_do_in_one_line_of_json_when_piped(run, capfd):
    assert run("certify", "--raw", "--profile", "nowhere")[0] == 2

    [line] = logged(capfd).splitlines()

    assert (line.isprintable(), json.loads(line)["model"]) == (True, HOSTILE)


def test_an_error_that_quotes_another_program_stays_text(capsys, monkeypatch):
    def fail():
        raise CannotMeasure(f"the backend said: {HOSTILE}")

    monkeypatch.setattr(main, "cli", fail)
    with pytest.raises(SystemExit, match="3"):
        main.main()

    said = capsys.readouterr().err
    assert "?[2J?1m" in said
    assert [line for line in said.splitlines()[1:] if not line.startswith("  ")] == []
