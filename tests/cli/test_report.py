"""`ctxcert report` and `compare`, with a record from each place where users have one."""

import asyncio
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import aiohttp
import pytest

from ctxcert.messages import to_json
from ctxcert.v1.admin_service_pb2 import GetCertificateResponse, RevokeCertificateRequest
from ctxcert.v1.cell_pb2 import RESULT_CLASS_RAW_BACKEND_CONTROL
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_VALID
from ctxcert_aggregator.store.db.core import Store
from tests.support.command import CTXCERT, ctxcert, environment
from tests.support.dashboard import add_record
from tests.support.fleet_processes import free_ports
from tests.support.simulated_records import HOSTILE, finding, hostile_record, record


def saved(name, made):
    Path(name).write_text(to_json(made))
    return name


@pytest.fixture
def upgraded(tmp_path):
    """The default state directory, after a driver upgrade that halved the context."""

    def fill(sql):
        add_record(sql, record(), STATUS_STALE, "the cell changed: driver_version", with_cell=False)
        add_record(sql, record(model="other"), STATUS_STALE, with_cell=False)
        add_record(sql, record(slowness=2.2, driver_version="2"), with_cell=False)

    async def write():
        async with Store(tmp_path / "xdg/ctxcert/ctxcert.db") as store:
            await store.transact(fill)

    (tmp_path / "xdg/ctxcert").mkdir(parents=True)
    asyncio.run(write())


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
    ("name", "start"), [("r.HTML", "<!doctype"), ("r.md", "# "), ("r.csv", "sequence,"), ("r.json", "{"), ("r", "<!")]
)
def test_the_suffix_picks_the_format(run, upgraded, name, start):
    Path(name).write_text("an earlier report")
    Path(name).chmod(0o640)

    assert run("report", "--output", name) == (0, "")
    assert Path(name).read_text().startswith(start)
    assert (Path(name).stat().st_mode & 0o777, sorted(os.listdir())) == (0o640, sorted([name, "xdg"]))  # noqa: PTH208


def test_a_file_cannot_vouch_that_its_record_still_holds(run):
    def standing(source, stdin=None):
        return json.loads(run("report", source, "--format", "json", stdin=stdin)[1])["standing"]

    def shown(status):
        return saved("shown.json", GetCertificateResponse(certificate=finding(status=status).certificate()))

    Path("windows.json").write_text(to_json(record()), "utf-16")
    run("report", shown(STATUS_REVOKED), "-o", "export.json")

    assert [standing("windows.json"), standing("-", to_json(record())), standing(shown(STATUS_VALID))] == [
        "unchecked"
    ] * 3
    assert [standing("export.json"), standing(saved("old.json", record(age_days=40)))] == ["revoked", "expired"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: "", "is not JSON"),
        (lambda text: text[:900], "is not JSON"),
        (lambda text: "[" * 100_000, "is not JSON"),
        (lambda text: "[1]", "holds no record"),
        (lambda text: '{"certificates": []}', "holds no record"),
        (lambda text: '{"tiers": 1}', "is not a record"),
        (lambda text: re.sub(r'"p95": [\d.]+', '"p95": "NaN"', text), "non-finite p95"),
        (
            lambda text: text.replace('"reservations": []', '"reservations": [{}]'),
            "calls a provisional figure certified",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(run, edit, words):
    Path("bad.json").write_text(edit(to_json(record())))

    status, message = run("report", "bad.json", "-o", "r.html")

    assert (status, message.startswith("bad.json "), Path("r.html").exists()) == (2, True, False)
    assert words in message


def test_nothing_is_made_or_lost_by_a_wrong_request(run):
    assert "holds no record; run `ctxcert certify`" in run("report")[1]
    assert run("report", "nowhere.json") == (2, "cannot read nowhere.json: No such file or directory")
    assert run("report", saved("r.json", record()), "-o", "./r.json")[1].startswith("r.json is the record itself")
    assert run("report", "r.json", "-o", "no/r.html") == (2, "cannot write no/r.html: No such file or directory")
    assert "ends in one of .html, .md, .csv, .json" in run("report", "r.json", "-o", "r.pdf")[1]
    assert "ends in one of" in run("certify", "--raw", "--url", "http://127.0.0.1:1", "--report", "r.pdf")[1]
    assert "--report needs a file's name" in run("compare", "r.json", "r.json", "--report", "-")[1]
    assert [path.name for path in Path().iterdir()] == ["r.json"]


@pytest.mark.parametrize(
    ("status", "age_days", "ended"), [(STATUS_VALID, 0, ""), (STATUS_STALE, 0, "stale"), (STATUS_VALID, 31, "expired")]
)
def test_certs_show_calls_only_a_valid_record_certified(run, monkeypatch, status, age_days, ended):
    found = GetCertificateResponse(certificate=finding(record(age_days=age_days), status).certificate())
    monkeypatch.setattr("ctxcert_cli.connect.admin_client.ask", lambda *_: found)

    text = run("certs", "show", 1, "--state-dir", ".")[1]

    assert f"{'When issued, it gave' if ended else 'Certified:'} 16k (agentic). 32k failed first_output" in text
    assert ("Certified" in text, f"no longer holds. Certificate 1 is {ended}" in text) == (not ended, bool(ended))


def test_an_upgrade_is_compared(run, upgraded):
    status, text = run("compare", "previous", "latest", "--report", "both.html")
    fields = json.loads(run("compare", "1", "3", "--json")[1])

    assert (status, text.splitlines()[-1]) == (0, "B reached less than A: 8k (certified) against 16k (stale).")
    assert re.search(r"4k +warm +3, 3 +841 ms → 1.85 s \(\+120%\)", text)
    assert fields["changed_facts"] == {"driver_version": {"a": "1", "b": "2"}}
    assert fields["medians"][0]["ratio"] == pytest.approx(2.2)
    assert Path("both.html").read_text().count('<g class="second">') >= 6


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda b: setattr(b, "result_class", RESULT_CLASS_RAW_BACKEND_CONTROL), "the result classes differ"),
        (lambda b: setattr(b.profile.workload, "output_tokens", 32), "output_tokens is 256 in A and 32 in B"),
        (lambda b: setattr(b.cell.facts["context_digest"], "text", "x"), "the stable context is different code"),
    ],
)
def test_unlike_evidence_is_not_comparable_and_gets_no_figures(run, change, why):
    change(b := record(slowness=2.2))
    files = saved("a.json", record()), saved("b.json", b)

    status, text = run("compare", *files, "--report", "both.html")
    fields = json.loads(run("compare", *files, "--json")[1])

    assert (status, fields["comparable"], fields["medians"]) == (1, False, [])
    assert re.match(f"Not comparable: .*{why}", text.splitlines()[-1])
    assert not re.search(r"\d%", text + Path("both.html").read_text().partition("</style>")[2])


def test_other_budgets_leave_only_the_times_comparable_and_a_lower_bound_gives_no_ratio(run):
    b = record(slowness=50)
    b.profile.warm.turn_ms *= 2

    status, text = run("compare", saved("a.json", record()), saved("b.json", b))

    assert (status, text.splitlines()[-1].partition(":")[0]) == (0, "Times are comparable, but contexts are not")
    assert re.search(r"4k +cold +1, 2 +9.63 s → ≥180 s  ", text)


def test_hostile_text_stays_text_in_a_comparison(run):
    text = run("compare", saved("a.json", record()), saved("b.json", hostile_record()))[1]

    assert "?[2J" in text
    assert not re.search(r"[\x1b\x9b\x07\r\u202e]|^Certified: 999k", text, re.M)


def test_certify_checks_the_reports_path_first_and_a_failed_write_costs_no_result(scripted, certify, tmp_path):
    (tmp_path / "gone").mkdir()
    backend = scripted(
        models=(HOSTILE,), on_turn=lambda turn: (tmp_path / "gone").rmdir() if turn.number == 2 else None
    )

    early = certify(backend.url, "--report", tmp_path / "never" / "r.html")
    assert (early.status, backend.turns) == (2, [])
    assert "cannot write" in early.stderr

    late = certify(backend.url, "--report", tmp_path / "gone" / "r.html")
    assert (late.status, late.record["provisional_context"]) == (2, 1024)
    assert "The record is kept; `ctxcert report local:1 --state-dir" in late.stderr
    assert not re.search(r"[\x1b\x9b\x07\u202e]|^Certified: 999k", late.stderr, re.M)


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
