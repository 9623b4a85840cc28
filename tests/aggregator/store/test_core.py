"""The store's times."""

from ctxcert_aggregator.store.db.core import moment, ms


def test_a_time_that_is_read_and_saved_again_does_not_move():
    """A job's times are saved again with every change to it. Arithmetic on floats loses a millisecond in this range."""
    stored = range(2_150_000_000_000, 2_150_000_001_000)

    assert [ms(moment(each)) for each in stored] == list(stored)
