"""Both clients refuse an old record that is served again."""

import pytest

from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from tests.support.signed_records import answer, record


@pytest.mark.parametrize("change", [{}, {"driver_version": "2"}], ids=["same cell", "after an upgrade"])
def test_an_older_record_replayed_after_a_downgrade_is_refused(told, change):
    before, after = answer(record(1, tiers=2)), answer(record(2, tiers=1, **change))

    got = [told(each) for each in (before, after, before, after)]

    assert [each[:2] for each in got] == [(8192, "certified"), (4096, "certified"), (0, "untrusted"), got[1][:2]]
    assert "replay" in got[2].reason


def test_a_record_that_was_seen_revoked_never_counts_again(told):
    assert told(answer(record(), status=STATUS_REVOKED))[:2] == (0, "revoked")
    assert told(answer(record()))[:2] == (0, "untrusted")
    assert told(answer(record(2))).tokens == 8192


def test_the_two_clients_can_share_one_memory(server, python_reader, go_reader, folder):
    for first, second in ((python_reader, go_reader), (go_reader, python_reader)):
        where = {"socket": server.socket, "memory": folder / f"{id(first)}.json"}
        server.says = answer(record(2, tiers=1, driver_version="2"))
        assert first(**where).tokens == 4096
        server.says = answer(record(1))
        assert second(**where).state == "untrusted"
