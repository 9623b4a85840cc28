"""Colour, and text that must not steer a terminal."""

import json
import re
import sys

import pytest
import structlog

from ctxcert.system.service import configure_logs
from ctxcert_cli.checks.results import ok, print_results
from ctxcert_cli.terminal.record import print_record
from tests.support.simulated_records import HOSTILE, record

COLOUR = re.compile(r"\x1b\[(\d+;)*(3|4|9|10)\d")


@pytest.mark.parametrize(("is_terminal", "no_color"), [(True, ""), (True, "1"), (False, "")])
def test_only_a_terminal_gets_colour_and_only_if_it_wants_it(capsys, monkeypatch, is_terminal, no_color):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)

    for show in (lambda: print_record(record()), lambda: print_results([ok("cell", "fine")])):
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
