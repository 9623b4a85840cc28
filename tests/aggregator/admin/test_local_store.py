"""Reading the store of `ctxcert certify`."""

import threading

import pytest

from ctxcert.errors import ExpectedError
from ctxcert.trust import signing
from ctxcert_aggregator.admin import bundles
from ctxcert_aggregator.admin.local_store import open_store
from tests.aggregator.admin.stores import write_released_store


def test_a_store_from_before_signing_gets_a_key_that_checks_its_exports(tmp_path):
    write_released_store(tmp_path / "ctxcert.db")

    with open_store(tmp_path) as store:
        sequences = [issued.sequence for issued in store.issued()]
        certificate = store.certificate(1)
        verified = bundles.verify(store.export(1), signing.public_keys(store.signing_keys()))

    assert sequences == [1, 2]
    assert verified.record == certificate.record


def test_the_store_is_closed_after_an_error(tmp_path):
    write_released_store(tmp_path / "ctxcert.db")
    before = set(threading.enumerate())

    with pytest.raises(ExpectedError, match="no certificate 3"), open_store(tmp_path) as store:
        store.certificate(3)

    assert set(threading.enumerate()) <= before
