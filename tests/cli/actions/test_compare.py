"""`ctxcert compare`."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from ctxcert.v1.cell_pb2 import RESULT_CLASS_RAW_BACKEND_CONTROL
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.sample_pb2 import ERROR_KIND_BACKEND
from ctxcert_aggregator.store.db.core import Store
from ctxcert_cli.main import cli
from tests.cli.records import saved
from tests.support.changing_fleet import FIRST, SECOND, Node
from tests.support.released_record import released_record
from tests.support.simulated_records import hostile_record, record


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
    assert re.search(r"4k +cold +1, 2 +9.63 s → ≥180 s, worse", text)


def test_hostile_text_stays_text_in_a_comparison(run):
    text = run("compare", saved("a.json", record()), saved("b.json", hostile_record()))[1]

    assert "?[2J" in text
    assert not re.search(r"[\x1b\x9b\x07\r\u202e]|^Certified: 999k", text, re.M)


def gate(run, *records, options=()):
    """Return the gate's exit status and its last line."""
    files = [saved(f"{index}.json", each) for index, each in enumerate(records)]
    status, text = run("compare", *files, "--fail-on-regression", *options)
    return status, text.splitlines()[-1]


def test_the_gate_fails_a_slower_upgrade_and_passes_the_way_back(run, upgraded):
    status, text = run("compare", "previous", "latest", "--fail-on-regression", "--report", "both.html")
    back = run("compare", "latest", "previous", "--fail-on-regression")

    assert status == 1
    assert text.splitlines()[-1].startswith("Regression in B (tolerance 10%): context reached 16k → 8k; ")
    assert text.splitlines()[-1] in Path("both.html").read_text()
    assert (back[0], back[1].splitlines()[-1]) == (0, "No regression in B (tolerance 10%).")


def test_the_tolerance_excuses_a_time_but_not_a_lost_context(run):
    fast, usual = record(slowness=0.85), record()

    assert gate(run, fast, usual)[0] == 1
    assert gate(run, fast, usual, options=["--tolerance", "40%"]) == (0, "No regression in B (tolerance 40%).")
    assert gate(run, usual, record(slowness=2.2), options=["--tolerance", "500%"])[0] == 1


def test_a_tolerance_alone_reports_a_regression_and_exits_with_0(run, upgraded):
    status, text = run("compare", "previous", "latest", "--tolerance", "2.5%", "--json")
    result = json.loads(text)["gate"]

    assert (status, result["passed"], result["tolerance"]) == (0, False, 0.025)
    assert {each["group"] for each in result["regressions"]} == {"context", "time", "overall"}


def without_times(made):
    for tier in made.tiers:
        for turns in ("cold", "warm", "history"):
            tier.ClearField(turns)


def broken_off(made):
    made.interruption.kind = ERROR_KIND_BACKEND
    made.certified_context = 8192


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda b: setattr(b.profile.workload, "output_tokens", 32), "the workloads differ"),
        (lambda b: setattr(b.scope, "users", 2), "the numbers of users differ (1 in A, 2 in B)"),
        (without_times, "they have no measured time in common"),
        (broken_off, "B reached less than A, but B was broken off"),
        (lambda b: b.borrowed.add(what="stored_samples"), "certify --fresh"),
    ],
)
def test_the_gate_does_not_pass_where_the_records_cannot_tell(run, change, why):
    change(b := record())

    status, line = gate(run, record(), b)

    assert status == 1
    assert line.startswith("Cannot tell whether B regressed: ")
    assert why in line


def test_a_quick_run_can_be_held_against_a_full_one(run):
    status, line = gate(run, record(), record(level=LEVEL_QUICK))

    assert status == 0
    assert line.startswith("No regression in B (tolerance 10%). Its context was not compared.")


def test_a_released_record_passes_against_itself_and_fails_once_it_is_slower(run):
    slower = released_record()
    slower.provenance.judge_version += 1
    for times in (slower.tiers[0].warm.decode_ms_per_token, slower.tiers[0].warm.turn_ms):
        times.p50, times.p90, times.p95 = 2 * times.p50, 2 * times.p90, 2 * times.p95

    assert gate(run, released_record(), released_record())[0] == 0
    assert gate(run, released_record(), slower)[1].startswith("Regression in B (tolerance 10%): warm ")


def test_several_records_stand_side_by_side_in_every_format(run):
    other_workload = record()
    other_workload.profile.workload.output_tokens = 32
    records = [record(), other_workload, record(kv_precision="q8_0"), record(kv_precision="f32")]
    files = [saved(f"{index}.json", each) for index, each in enumerate(records)]

    status, text = run("compare", *files, "--tolerance", "10%", "--report", "all.html")
    fields = json.loads(run("compare", *files, "--tolerance", "10%", "--json")[1])
    lines = [" ".join(line.split()) for line in text.splitlines()]

    assert status == 1
    assert "kv_precision f16 f16 q8_0 f32" in lines
    assert "TIER MEMORY A C D" in lines
    assert "16k memory needed 7.8 GiB 6.6 GiB (-15%), better 10.2 GiB (+32%), worse" in lines
    assert [line.partition(" (")[0] for line in lines[-2:]] == ["No regression in C", "Regression in D"]
    assert ' stressed">10.2 GiB (+32%), worse</td>' in Path("all.html").read_text()
    assert (fields["comparable"], fields["gate"]["passed"]) == (False, False)
    assert [pair["comparable"] for pair in fields["comparisons"]] == [False, True, True]
    assert [pair["gate"]["passed"] for pair in fields["comparisons"]] == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["a.json"] * 9, "up to 8 records, not 9"), (["-", "-"], "only one record can be read from stdin")],
)
def test_records_that_cannot_all_be_read_are_refused(run, arguments, message):
    status, text = run("compare", *arguments)

    assert status == 2
    assert message in text


@pytest.mark.parametrize("tolerance", ["10", "0.1", "-5%", "nan%", "%"])
def test_a_tolerance_must_be_a_percentage(tolerance):
    result = CliRunner().invoke(cli, ["compare", "a", "b", "--tolerance", tolerance])

    assert result.exit_code == 2
    assert "is not a percentage; write it as 10%" in result.output


@pytest.mark.parametrize(
    ("addresses", "previous"),
    [([FIRST, SECOND, FIRST], 1), ([FIRST, SECOND, FIRST, SECOND], 2), ([FIRST, FIRST, SECOND], 2)],
)
def test_previous_is_of_the_same_server_if_that_has_an_earlier_record(run, tmp_path, addresses, previous):
    def fill(sql):
        node = Node(sql, "host")
        for version, address in enumerate(addresses):
            node.is_certified({address: node.record(backend_version=str(version))})

    async def write():
        async with Store(tmp_path / "own/ctxcert.db") as store:
            await store.transact(fill)

    (tmp_path / "own").mkdir()
    asyncio.run(write())

    text = run("compare", "previous", "latest", "--state-dir", str(tmp_path / "own"))[1]

    assert text.startswith(f"A: record {previous},")
