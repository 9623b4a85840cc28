"""Which record the dashboard shows for each cell, and what it says of it."""

import re
from urllib.parse import urlencode

from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED
from ctxcert.v1.policy_pb2 import LEVEL_QUICK, Profile
from tests.support.dashboard import Dashboard, add_cell, add_node, add_record, troubled_fleet
from tests.support.simulated_records import record


def test_only_a_valid_record_gives_a_figure(troubled):
    keys = ("standing", "certified_context", "provisional_context", "fits_context")
    cells = {name: [tuple(cell[key] for key in keys) for cell in own] for name, own in troubled.cells().items()}

    assert cells == {
        "healthy": [("certified", 16384, 0, 65536)],
        "expiring": [("certified", 16384, 0, 65536)],
        "downgraded": [("certified", 8192, 0, 65536)],
        "provisional": [("provisional", 0, 16384, 65536)],
        "hopeless": [("nothing", 0, 0, 65536)],
        "expired": [("expired", 0, 0, 0)],
        "stale": [("stale", 0, 0, 0)],
        "running": [("unmeasured", 0, 0, 0)],
        "hostile": [("certified", 16384, 0, 65536), ("stale", 0, 0, 0)],
        "silent": [],
    }


def test_an_upgraded_cell_says_why_it_is_stale_why_it_waits_and_what_it_had(troubled):
    [cell] = troubled.cells()["stale"]
    query = urlencode({"node": "stale", "id": cell["cell_id"], "profile": "agentic"})

    page = troubled.get(f"/api/cell?{query}").json

    assert cell["status_reason"] == "the cell changed: driver_version"
    assert cell["job"] == {
        "state": "queued",
        "level": "quick",
        "cause": "stale",
        "reason": "changed",
        "waiting": "the node is not connected",
    }
    assert (page["cell"], page["verdict"]) == (cell, "Not certified: this record is stale.")
    assert [(past["status"], past["context_when_issued"]) for past in page["history"]] == [("STATUS_STALE", 16384)]


def test_a_cell_that_keeps_failing_its_retries_stays_downgraded_until_a_renewal_would_be_due(tmp_path):
    def fill(sql):
        for name, failing_days in (("lately", 1), ("for-long", 20)):
            add_node(sql, name)
            add_record(sql, record(name, age_days=25), STATUS_SUPERSEDED)
            add_record(sql, record(name, slowness=50, age_days=failing_days), STATUS_SUPERSEDED)
            add_record(sql, record(name, slowness=50))

    with Dashboard(tmp_path, fill) as dashboard:
        fallen = {name: cell["downgraded_from"] for name, [cell] in dashboard.cells().items()}

    assert fallen == {"lately": 16384, "for-long": 0}


def test_a_node_has_no_row_for_a_profile_whose_labels_it_lacks(tmp_path):
    def fill(sql):
        for rack in ("a", "b"):
            add_node(sql, rack, rack=rack)
            add_cell(sql, record(rack))
        sql("INSERT INTO profiles VALUES ('big', ?)", Profile(name="big", labels={"rack": "a"}).SerializeToString())

    with Dashboard(tmp_path, fill) as dashboard:
        assert {name: len(own) for name, own in dashboard.cells().items()} == {"a": 2, "b": 1}


def test_what_is_no_downgrade(tmp_path):
    def fill(sql):
        for name in ("twins", "screened", "withdrawn"):
            add_node(sql, name)
        add_record(sql, record("twins"))
        add_record(sql, record("twins", slowness=2.2, backend="ollama"))
        add_record(sql, record("screened", level=LEVEL_QUICK), STATUS_SUPERSEDED)
        add_record(sql, record("screened", slowness=2.2))
        add_record(sql, record("withdrawn", driver_version="0"), STATUS_REVOKED, with_cell=False)
        add_record(sql, record("withdrawn", slowness=2.2))

    with Dashboard(tmp_path, fill) as dashboard:
        assert [cell["downgraded_from"] for own in dashboard.cells().values() for cell in own] == [0] * 4
        series = 'ctxcert_certified_context_tokens{model="coder-8b",node="twins",profile="agentic"}'
        assert [line for line in dashboard.get("/metrics").text.splitlines() if series in line] == [f"{series} 8192.0"]


def test_a_models_two_backends_are_told_apart_and_only_the_slow_one_is_an_outlier(tmp_path):
    def fill(sql):
        for name, slowness in (("peer", 1), ("twins", 2.2)):
            add_node(sql, name)
            add_record(sql, record(name, slowness=slowness, backend="ollama"))
        add_record(sql, record("twins"))

    with Dashboard(tmp_path, fill) as dashboard:
        flagged = {cell["backend"]: [flag["code"] for flag in cell["flags"]] for cell in dashboard.cells()["twins"]}
        named = re.findall(r">(\d+k) certified<.*?<small>On (\S+)</small>", dashboard.get("/?node=twins").text)

    assert flagged == {"ollama": ["slower_than_peers"], "llama-server": []}
    assert sorted(named) == [("16k", "llama-server"), ("8k", "ollama")]


def test_postgresql_gives_the_same_fleet(tmp_path, troubled, postgres):
    def told(dashboard):
        return re.sub(r"(_timestamp_seconds{.*}) .*", r"\1", dashboard.get("/metrics").text).splitlines()

    with Dashboard(tmp_path, troubled_fleet, postgres.new_database()) as dashboard:
        assert sorted(told(dashboard)) == sorted(told(troubled))
        assert [past["sequence"] for past in dashboard.get("/api/certificate?number=7").json["history"]] == [7, 6]


def test_one_old_record_never_speaks_for_two_cells(tmp_path):
    def fill(sql):
        add_node(sql, "gpu-1")
        add_record(sql, record(), STATUS_STALE, "the cell changed: driver_version", with_cell=False)
        add_cell(sql, record(driver_version="2"))
        add_cell(sql, record(driver_version="2", backend="ollama"))

    with Dashboard(tmp_path, fill) as dashboard:
        standings = [cell["standing"] for cell in dashboard.cells()["gpu-1"]]

    assert sorted(standings) == ["stale", "unmeasured"]


def test_a_model_that_is_gone_is_listed_until_its_record_would_have_expired(tmp_path):
    def fill(sql):
        add_node(sql, "gpu-1")
        add_record(sql, record(model="lately", age_days=29), STATUS_STALE, with_cell=False)
        add_record(sql, record(model="long-ago", age_days=31), STATUS_STALE, with_cell=False)

    with Dashboard(tmp_path, fill) as dashboard:
        [cell] = dashboard.cells()["gpu-1"]

    assert (cell["model"], cell["standing"], cell["backend"]) == ("lately", "stale", "")


def test_the_overview_states_the_scope_once_and_its_json_for_each_valid_record(troubled):
    scope = "Scope: stable-context workload, one user, 256 output tokens, long-lived contenox caller"
    cells = troubled.cells()

    assert troubled.get("/").text.count(scope) == 1
    assert cells["healthy"][0]["scope"].startswith(scope)
    assert cells["expired"][0]["scope"] == ""
