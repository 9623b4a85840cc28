"""Finding a record by its age or its number."""

import json
import re
from pathlib import Path

import pytest

from tests.cli.records import saved
from tests.support.simulated_records import record


def test_certifys_records_are_found_by_age_and_by_number(run, upgraded):
    assert run("report", "--format", "md")[1].startswith("# Certified for 8k tokens of context, not 16k.")
    assert "stale.\n\nReason: the cell changed: driver_version" in run("report", "1", "--format", "md")[1]
    assert json.loads(run("report", "previous", "--format", "json")[1])["certificate"]["sequence"] == 1
    assert re.search(r"\n1 .* 16k +stale .*\n2 .*\n3 .* 8k +certified", run("report", "--list")[1])
    assert re.search("no record 4 .* --list", run("report", "4")[1].replace("report --list", " --list"))


def test_a_number_that_could_mean_two_records_is_refused(run, upgraded):
    Path("xdg/ctxcert/login").mkdir()
    Path("xdg/ctxcert/login/identity.pem").touch()

    assert run("report", "3") == (2, "this host has both its own records and a fleet's; say local:3 or fleet:3")
    assert run("report", "local:3")[0] == 0
    assert run("report", "local:3", "--state-dir", "xdg/ctxcert/login")[0] == 0
    assert "mistyped" in run("report", "fleet:3", "--state-dir", "mistyped")[1]


@pytest.mark.parametrize(
    "command",
    [["report", "--format", "md"], ["report", "2"], ["report", "--list"], ["compare", "previous", "latest"]],
)
def test_a_command_opens_the_store_once(run, upgraded, store_openings, command):
    assert run(*command, "--state-dir", "xdg/ctxcert")[0] == 0
    assert store_openings == [Path("xdg/ctxcert/ctxcert.db")]


def test_a_file_is_read_without_opening_the_store(run, upgraded, store_openings):
    assert run("report", saved("r.json", record()), "--state-dir", "xdg/ctxcert")[0] == 0
    assert store_openings == []
