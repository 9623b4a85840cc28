"""What a cell's page says of its past, and where an old link leads."""

from datetime import datetime

import pytest

from ctxcert_aggregator.store import cells
from tests.support.changing_fleet import FIRST, Node
from tests.support.dashboard import RUN_STARTED, Dashboard
from tests.support.simulated_records import HOSTILE, record

GIB = 2**30


def story(sql):
    changed = Node(sql, "changed")
    changed.is_certified({FIRST: changed.record()})
    changed.serves({FIRST: changed.record(driver_version="2")})
    changed.serves({FIRST: changed.record(driver_version="3", memory_bytes=24 * GIB + 1, slots=2)})
    revoked = Node(sql, "revoked")
    revoked.revoke(revoked.is_certified({FIRST: revoked.record()}), "a fan has failed", "alice")
    revoked.pause("bob")
    gone = Node(sql, "gone")
    gone.is_certified({FIRST: gone.record(age_days=40)})
    gone.serves({})
    hostile = Node(sql, "hostile")
    hostile.is_certified({HOSTILE: hostile.record(backend_version=HOSTILE)})
    hostile.serves({HOSTILE: hostile.record(driver_version=HOSTILE)})
    hostile.pause(HOSTILE)


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with Dashboard(tmp_path_factory.mktemp("story"), story) as running:
        yield running


def link(node, **facts):
    return f"cell?node={node}&id={record(**facts).cell.id}&profile=agentic"


@pytest.mark.parametrize("old", [{}, {"driver_version": "2"}], ids=["measured", "never measured"])
def test_a_link_leads_to_the_cell_that_took_its_place_and_says_so(dashboard, old):
    [present] = dashboard.cells()["changed"]

    page = dashboard.get(f"/api/{link('changed', **old)}").json

    assert (page["cell"], page["replaces_cell_id"]) == (present, record(**old).cell.id)
    assert "The cell in this link has changed" in dashboard.get(f"/{link('changed', **old)}").text


def test_a_link_to_a_model_that_is_long_gone_leads_to_its_last_record(dashboard):
    page = dashboard.get(f"/api/{link('gone')}").json

    assert (page["cell"], page["standing"], page["certificate"]["sequence"]) == (None, "stale", 3)


def test_a_change_has_its_old_and_new_values(dashboard):
    [past] = dashboard.get("/api/certificate?number=1").json["history"]

    assert past["backend"] == FIRST
    assert [tuple(change.values()) for change in past["changes"]] == [
        ("memory_bytes", str(24 * GIB), str(24 * GIB + 1)),
        ("driver_version", "1", "3"),
        ("slots", None, "2"),
    ]
    for path in ("/", "/certificate?number=1"):
        assert "driver_version: 1 → <b>3</b>" in dashboard.get(path).text


def test_a_revocation_and_a_pause_have_their_time_and_actor(dashboard):
    page = dashboard.get(f"/api/{link('revoked')}").json
    [past] = page["history"]
    [pause] = page["node_actions"]

    assert (past["ended_by"], page["cell"]["ended_by"], pause["actor"]) == ("alice", "alice", "bob")
    assert past["issued_at"] < past["ended_at"] < pause["at"]
    for path in ("/", f"/{link('revoked')}"):
        assert f"{datetime.fromisoformat(past['ended_at']):%Y-%m-%d %H:%M} UTC, by alice" in dashboard.get(path).text


def test_old_and_new_values_backends_and_actors_stay_text(dashboard):
    for path in ("/?node=hostile", "/certificate?number=4", "/compare?a=1&b=4"):
        text = dashboard.get(path).text
        assert "&lt;script&gt;" in text
        assert "<script>window" not in text


def test_a_job_says_why_it_is_due(dashboard, troubled):
    cells = dashboard.cells() | troubled.cells()
    names = ("changed", "revoked", "expired", "expiring", "provisional", "running")

    assert [cells[name][0]["job"]["reason"] for name in names] == [
        "changed",
        "revoked",
        "expired",
        "renewal",
        "renewal",
        "new",
    ]


def test_a_running_job_has_its_tier_and_start(troubled):
    [cell] = troubled.cells()["running"]

    assert (cell["job"]["tier_tokens"], cell["job"]["started_at"]) == (8192, RUN_STARTED.isoformat())
    assert "being measured (new) at 8k, started 2026-12-24 18:30 UTC." in troubled.get(f"/{link('running')}").text


def test_a_cell_that_is_unseen_after_a_restart_is_shown_as_readers_get_it(tmp_path):
    def fill(sql):
        for name in ("rebooted", "back"):
            node = Node(sql, name)
            node.is_certified({FIRST: node.record()})
            cells.mark_unseen(sql, name)
        node.serves({FIRST: node.record()})

    with Dashboard(tmp_path, fill) as dashboard:
        shown = dashboard.cells()
        pages = {name: dashboard.get(f"/{link(name)}").text for name in shown}
        overview = dashboard.get("/").text

    [rebooted], [back] = shown["rebooted"], shown["back"]
    assert (rebooted["standing"], rebooted["certified_context"]) == ("stale", 0)
    assert (back["standing"], back["certified_context"]) == ("certified", 16384)
    words = "has not seen its backend since it started"
    assert (words in overview, words in pages["rebooted"], words in pages["back"]) == (True, True, False)
