"""Why a port could not be opened."""

import errno

import pytest

from ctxcert.errors import CannotMeasure
from ctxcert_aggregator.config.ports import open_port, why_not_opened
from ctxcert_aggregator.rpc.listening import check_free


def test_a_taken_port_is_named_with_advice():
    with open_port("127.0.0.1", 0) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"

        with pytest.raises(CannotMeasure) as refusal:
            check_free(address)

    assert str(refusal.value) == f"cannot listen on {address}: address in use; is an aggregator running already?"


def test_any_other_cause_is_given_in_the_systems_words_and_without_that_advice():
    assert why_not_opened(OSError(errno.EACCES, "while binding"), if_in_use="try another") == "Permission denied"
