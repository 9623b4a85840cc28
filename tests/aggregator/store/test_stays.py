"""Each cell is held against its own past, however many backends of its node serve its model."""

import functools
from datetime import UTC, datetime, timedelta

import pytest

from ctxcert.v1.admin_service_pb2 import ListCertificatesRequest
from ctxcert.v1.answer_pb2 import STATE_NEVER_MEASURED, STATE_REVOKED, STATE_STALE
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.store import listings, published, stays
from ctxcert_aggregator.store.db.core import Store
from tests.support.changing_fleet import FIRST, FOR_8K, FOR_16K, FOR_32K, SECOND, Node
from tests.support.dashboard import Dashboard

THIRD = "http://127.0.0.1:8082"
# The facts of the second backend before and after its upgrade. The first is a llama-server with one slot.
TWINS = {
    "another kind": ({"backend": "ollama"}, {"backend": "ollama"}),
    "same kind": ({"slots": 4}, {"slots": 4}),
    "same kind, set up anew": ({"slots": 4}, {"slots": 2}),
}


@pytest.fixture(params=["followed", "stored by 0.2.0"])
def fleet(request, tmp_path):
    """Return a function that starts a dashboard on one node's story. Release 0.2.0 stored the same, but no stays."""

    def fill(story, sql):
        story(Node(sql, "gpu-1"))
        if request.param != "followed":
            sql("DELETE FROM stays")

    return lambda story: Dashboard(tmp_path, functools.partial(fill, story))


def by_backend(dashboard):
    return {cell["backend"]: cell for cell in dashboard.cells()["gpu-1"]}


def history(dashboard, cell):
    page = dashboard.get(f"/api/cell?node=gpu-1&id={cell['cell_id']}&profile=agentic").json
    return [past["sequence"] for past in page["history"]]


def answers(dashboard):
    found = dashboard.call(published.answers(dashboard.store, "gpu-1", datetime.now(UTC)))
    return {answer.cell_id: answer for answer in found}


def upgrade_both(node, twin, order=1):
    """Certify 32k as record 1 and 8k as record 2. Then upgrade both, and return the records that they would earn."""
    before, after = TWINS[twin]
    node.is_certified({FIRST: node.record(FOR_32K), SECOND: node.record(FOR_8K, **before)})
    upgraded = {
        FIRST: node.record(FOR_16K, backend_version="2"),
        SECOND: node.record(FOR_8K, backend_version="2", **after),
    }
    node.serves(upgraded)
    return list(upgraded.values())[::order]


@pytest.mark.parametrize("twin", TWINS)
def test_each_upgraded_twin_has_its_own_stale_record(fleet, twin):
    with fleet(lambda node: upgrade_both(node, twin)) as dashboard:
        cells = by_backend(dashboard)
        told = answers(dashboard)
        listed = dashboard.call(listings.certificates(dashboard.store, ListCertificatesRequest(), datetime.now(UTC)))

    assert {backend: cell["sequence"] for backend, cell in cells.items()} == {FIRST: 1, SECOND: 2}
    assert cells[FIRST]["changes"] == [{"fact": "backend_version", "old": "1", "new": "2"}]
    first, second = (told[cells[backend]["cell_id"]] for backend in (FIRST, SECOND))
    assert (first.state, first.sequence, first.provisional_context) == (STATE_STALE, 1, 32768)
    assert (second.state, second.sequence) == (STATE_STALE, 2)
    assert [each.sequence for each in listed] == [1, 2]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("twin", TWINS)
def test_only_the_twin_that_fell_is_downgraded_and_an_outlier(fleet, twin, order):
    with fleet(lambda node: node.earns(*upgrade_both(node, twin, order))) as dashboard:
        fallen, steady = (by_backend(dashboard)[backend] for backend in (FIRST, SECOND))
        pasts = [history(dashboard, cell)[1:] for cell in (fallen, steady)]
        shown = dashboard.call(listings.certificate(dashboard.store, fallen["sequence"], datetime.now(UTC)))

    assert (fallen["downgraded_from"], fallen["downgraded_from_sequence"]) == (32768, 1)
    assert [flag["code"] for flag in fallen["flags"]] == ["slower_than_before"]
    assert (steady["downgraded_from"], steady["flags"]) == (0, [])
    assert pasts == [[1], [2]]
    assert [each.sequence for each in shown.history] == [fallen["sequence"], 1]


def test_a_twin_does_not_escape_its_revocation_by_an_upgrade(fleet):
    def story(node):
        node.is_certified({FIRST: node.record(), SECOND: node.record(slots=4)})
        node.revoke(1, "wrong", "alice")
        node.serves({FIRST: node.record(backend_version="2"), SECOND: node.record(backend_version="2", slots=4)})

    with fleet(story) as dashboard:
        cells = by_backend(dashboard)
        told = answers(dashboard)

    assert [told[cells[backend]["cell_id"]].state for backend in (FIRST, SECOND)] == [STATE_REVOKED, STATE_STALE]


def test_a_new_twin_has_no_past_even_if_the_other_is_upgraded_later(fleet):
    def story(node):
        twin = node.record(FOR_8K, slots=4)
        node.is_certified({FIRST: node.record(FOR_32K)})
        node.serves({FIRST: node.record(), SECOND: twin})
        node.earns(twin)
        node.serves({FIRST: node.record(backend_version="2"), SECOND: twin, THIRD: node.record(slots=8)})

    with fleet(story) as dashboard:
        cells = by_backend(dashboard)
        assert [history(dashboard, cells[backend]) for backend in (FIRST, SECOND, THIRD)] == [[1], [2], []]
        assert answers(dashboard)[cells[THIRD]["cell_id"]].state == STATE_NEVER_MEASURED

    assert cells[SECOND]["downgraded_from"] == 0
    assert cells[THIRD]["job"]["cause"] == "new"


def test_a_cell_keeps_its_past_through_a_roll_back_and_a_new_address(fleet):
    def story(node):
        node.is_certified({FIRST: node.record()})
        node.is_certified({FIRST: node.record(slots=2)})
        node.is_certified({FIRST: node.record()})
        node.is_certified({SECOND: node.record(FOR_32K)})
        node.is_certified({THIRD: node.record(backend_version="2")})

    with fleet(story) as dashboard:
        cell = by_backend(dashboard)[THIRD]
        assert history(dashboard, cell) == [5, 4, 3, 2, 1]

    assert cell["downgraded_from_sequence"] == 4


def test_a_downgrade_names_the_last_full_record_and_not_the_quick_one_between(fleet):
    def story(node):
        node.is_certified({FIRST: node.record(FOR_32K)})
        node.is_certified({FIRST: node.record(level=LEVEL_QUICK, backend_version="2")})
        node.earns(node.record(backend_version="2"))

    with fleet(story) as dashboard:
        assert 'href="compare?a=1&amp;b=3"' in dashboard.get("/").text
        assert 'href="compare?a=1&amp;b=3"' in dashboard.get("/certificate?number=3").text
        assert "backend_version" in dashboard.get("/compare?a=1&b=3").text


def test_twins_that_the_facts_cannot_tell_apart_get_their_own_past_or_none(fleet, request):
    def story(node):
        node.is_certified({FIRST: node.record(FOR_32K, slots=1), SECOND: node.record(FOR_8K, slots=2)})
        node.is_certified({SECOND: node.record(FOR_8K, slots=3), FIRST: node.record(FOR_32K, slots=4)})

    with fleet(story) as dashboard:
        pasts = [history(dashboard, by_backend(dashboard)[backend]) for backend in (FIRST, SECOND)]

    assert pasts == ([[4, 1], [3, 2]] if "followed" in request.node.name else [[4], [3]])


def test_identical_servers_share_a_past_until_one_of_them_changes(tmp_path):
    def fill(sql):
        node = Node(sql, "gpu-1")
        same = node.record(FOR_32K)
        changed = node.record(backend_version="2")
        node.serves({FIRST: same, SECOND: same})
        node.earns(same)
        node.serves({FIRST: same, SECOND: changed})
        node.earns(same, changed)

    with Dashboard(tmp_path, fill) as dashboard:
        cells = by_backend(dashboard)
        assert [history(dashboard, cells[backend]) for backend in (FIRST, SECOND)] == [[2, 1], [3, 1]]

    assert cells[SECOND]["downgraded_from_sequence"] == 1


@pytest.mark.long
@pytest.mark.parametrize("keeps_stays", [True, False])
def test_postgresql_tells_twins_apart_too(tmp_path, postgres, keeps_stays):
    def fill(sql):
        node = Node(sql, "gpu-1")
        node.earns(upgrade_both(node, "same kind")[0])
        if not keeps_stays:
            sql("DELETE FROM stays")

    with Dashboard(tmp_path, fill, postgres.new_database()) as dashboard:
        cells = by_backend(dashboard)
        assert [history(dashboard, cells[backend]) for backend in (FIRST, SECOND)] == [[3, 1], [2]]
        assert answers(dashboard)[cells[SECOND]["cell_id"]].sequence == 2

    assert cells[FIRST]["downgraded_from"] == 32768
    assert cells[SECOND]["ended_by"] == "(aggregator)"


def test_a_long_history_of_two_alike_servers_is_traced(fleet):
    def story(node):
        for version in range(20):
            facts = {"backend_version": str(version)}
            node.is_certified({FIRST: node.record(**facts), SECOND: node.record(slots=4, **facts)})

    with fleet(story) as dashboard:
        assert history(dashboard, by_backend(dashboard)[SECOND]) == list(range(40, 0, -2))


async def test_a_cell_that_left_without_a_record_is_forgotten_after_a_month(tmp_path):
    def story(sql):
        node = Node(sql, "gpu-1")
        node.is_certified({FIRST: node.record()})
        for version in ("2", "3"):
            node.serves({FIRST: node.record(backend_version=version)})
        kept = [len(stays.of_lineage(sql, "gpu-1", node.record().cell.id))]
        node.tick(timedelta(days=31))
        node.serves({FIRST: node.record(backend_version="4")})
        return [*kept, len(stays.of_lineage(sql, "gpu-1", node.record().cell.id))]

    async with Store(tmp_path / "ctxcert.db") as store:
        assert await store.transact(story) == [3, 2]


@pytest.mark.parametrize("is_revoked", [False, True])
def test_an_old_claim_does_not_carry_over_a_later_record_that_an_identical_server_still_has(tmp_path, is_revoked):
    def story(sql):
        node = Node(sql, "gpu-1")
        old = node.record(FOR_32K)
        node.serves({FIRST: old, SECOND: old})
        node.earns(old)
        slower = node.record(FOR_8K, backend_version="2")
        node.serves({FIRST: slower, SECOND: slower})
        last = node.earns(slower)
        if is_revoked:
            node.revoke(last, "a fan has failed", "alice")
        node.serves({FIRST: node.record(backend_version="3"), SECOND: slower})

    with Dashboard(tmp_path, story) as dashboard:
        upgraded = answers(dashboard)[by_backend(dashboard)[FIRST]["cell_id"]]

    assert (upgraded.state, upgraded.provisional_context) == (STATE_NEVER_MEASURED, 0)
