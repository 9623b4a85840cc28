"""`ctxcert report`."""

import asyncio
import os
import pty
import subprocess
from pathlib import Path

import aiohttp
import pytest

from ctxcert.messages import to_json
from ctxcert.v1.admin_service_pb2 import RevokeCertificateRequest
from tests.cli.records import saved
from tests.support.command import CTXCERT, ctxcert, environment
from tests.support.network import free_ports
from tests.support.simulated_records import record


@pytest.mark.parametrize(
    ("name", "start"), [("r.HTML", "<!doctype"), ("r.md", "# "), ("r.csv", "sequence,"), ("r.json", "{"), ("r", "<!")]
)
def test_the_suffix_picks_the_format(run, upgraded, name, start):
    Path(name).write_text("an earlier report")
    Path(name).chmod(0o640)

    assert run("report", "--output", name) == (0, "")
    assert Path(name).read_text().startswith(start)
    assert (Path(name).stat().st_mode & 0o777, sorted(os.listdir())) == (0o640, sorted([name, "xdg"]))  # noqa: PTH208


def test_nothing_is_made_or_lost_by_a_wrong_request(run):
    assert "holds no record; run `ctxcert certify`" in run("report")[1]
    assert run("report", "nowhere.json") == (2, "cannot read nowhere.json: No such file or directory")
    assert run("report", saved("r.json", record()), "-o", "./r.json")[1].startswith("r.json is the record itself")
    assert run("report", "r.json", "-o", "no/r.html") == (2, "cannot write no/r.html: No such file or directory")
    assert "ends in one of .html, .md, .csv, .json" in run("report", "r.json", "-o", "r.pdf")[1]
    assert "ends in one of" in run("certify", "--raw", "--url", "http://127.0.0.1:1", "--report", "r.pdf")[1]
    assert "--report needs a file's name" in run("compare", "r.json", "r.json", "--report", "-")[1]
    assert [path.name for path in Path().iterdir()] == ["r.json"]


@pytest.mark.long
async def test_a_fleets_certificate_is_on_its_dashboard_and_is_reported_with_its_status(aggregator):
    [port] = free_ports(1)
    fleet = await aggregator(dashboard={"port": port})
    await (await fleet.agent()).finish()
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/api/fleet") as answer:
        [[cell]] = [node["cells"] for node in (await answer.json())["nodes"]]
    assert (cell["sequence"], cell["standing"], cell["provisional_context"]) == (1, "provisional", 1024)
    await fleet.admin.RevokeCertificate(RevokeCertificateRequest(sequence=1, reason="a fan had failed"))

    result = await asyncio.to_thread(ctxcert, "report", "1", "--state-dir", fleet.state, "--format", "md")

    assert result.stdout.startswith("# Not certified: this record is revoked.\n\nReason: a fan had failed.")


def test_a_terminal_is_not_flooded_with_html(tmp_path):
    (tmp_path / "r.json").write_text(to_json(record(sequence=7)))
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        subprocess.run([CTXCERT, "report", "r.json"], cwd=tmp_path, stdout=terminal, env=environment(), check=True)

    assert (tmp_path / "ctxcert-7.html").read_text().startswith("<!doctype html>")
