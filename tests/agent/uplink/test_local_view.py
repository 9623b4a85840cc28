"""Which old record speaks for a cell that the aggregator has not heard of."""

from ctxcert.answers.choose import choose
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, STATE_NEVER_MEASURED, STATE_REVOKED, STATE_STALE
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert_agent.uplink.local_view import corrected_answers
from tests.support.signed_records import answer, record


def served(received, *records):
    """Return the sequence, state, provisional figure and currency of each answer, given the records' cells."""
    backend = BackendReport(cells=[CellReport(cell=each.cell) for each in records])
    answers = corrected_answers("a", received, Inventory(backends=[backend]), Inventory())
    return [(each.sequence, each.state, each.provisional_context, each.current) for each in answers]


def test_the_newest_lost_record_speaks_for_a_changed_cell():
    received = [answer(record(1, slots=4)), answer(record(3)), answer(record(2, slots=2))]

    assert served(received, record(driver_version="2")) == [
        (3, STATE_STALE, 8192, True),
        (1, STATE_STALE, 0, False),
        (2, STATE_STALE, 0, False),
    ]


def test_two_set_ups_of_one_model_keep_their_own_records_through_an_upgrade():
    received = [answer(record(5, slots=1)), answer(record(9, slots=2))]
    upgraded = [record(slots=1, driver_version="2"), record(slots=2, driver_version="2")]

    assert served(received, *upgraded) == [(5, STATE_STALE, 8192, True), (9, STATE_STALE, 8192, True)]
    assert served(received[1:], *upgraded) == [(0, STATE_NEVER_MEASURED, 0, True), (9, STATE_STALE, 8192, True)]


def test_no_record_speaks_for_two_cells():
    assert served([answer(record())], record(driver_version="2"), record(driver_version="3")) == [
        (1, STATE_STALE, 8192, True),
        (0, STATE_NEVER_MEASURED, 0, True),
    ]


def test_each_profile_has_a_predecessor_of_its_own():
    small = record(1, tiers=1)
    small.latency_tier = "interactive"

    assert served([answer(small), answer(record(2))], record(driver_version="2")) == [
        (2, STATE_STALE, 8192, True),
        (1, STATE_STALE, 4096, True),
    ]


def test_other_weights_under_the_same_name_inherit_nothing():
    assert served([answer(record())], record(model_digest="sha256:ff")) == [
        (0, STATE_NEVER_MEASURED, 0, True),
        (1, STATE_STALE, 0, False),
    ]


def test_a_revoked_record_stays_revoked_after_an_upgrade():
    revoked = answer(record(), status=STATUS_REVOKED)

    assert served([revoked], record(driver_version="2")) == [(1, STATE_REVOKED, 0, True)]


def test_a_lost_cell_is_stale_even_while_another_serves_the_same_model():
    assert served([answer(record(1)), answer(record(2, slots=4))], record()) == [
        (1, STATE_CERTIFIED, 0, True),
        (2, STATE_STALE, 0, False),
    ]


def test_a_cell_that_the_aggregator_has_not_heard_of_is_not_ambiguous_beside_profiles_for_other_purposes():
    received = [answer(record(1)), answer(record(2, users=4)), answer(record(3, workload="agent"))]
    backend = BackendReport(cells=[CellReport(cell=record(model_name="new").cell)])

    answers = corrected_answers("a", received, Inventory(backends=[backend]), Inventory())

    chosen = [choose(answers, Query(model="new", users=users)) for users in (0, 4)]
    assert [(each.state, each.latency_tier) for each in chosen] == [
        (STATE_NEVER_MEASURED, "agentic"),
        (STATE_NEVER_MEASURED, "agentic-4-users"),
    ]


def test_two_servers_that_were_moved_and_upgraded_at_once_and_are_alike_inherit_nothing():
    received = [answer(record(1, backend_version="1")), answer(record(2, tiers=1, backend_version="2"))]

    assert served(received, record(backend_version="3"))[0] == (0, STATE_NEVER_MEASURED, 0, True)
