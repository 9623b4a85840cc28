"""Slow nodes."""

import pytest

from ctxcert_aggregator.rules import outliers


@pytest.mark.parametrize(
    ("own", "peers", "flagged"),
    [
        ([20, 30, 40], [[20, 30, 40]], False),
        ([24, 36, 48], [[20, 30, 40]], False),
        ([20, 30, 80], [[20, 30, 40]], False),
        ([30, 45], [[20, 30, 40]], True),
        ([30, 45], [[20, 30], [30, 45], [30, 45]], False),
        ([1.5], [[1]], False),
        ([30], [], False),
    ],
)
def test_only_a_clearly_slower_node_is_flagged(own, peers, flagged):
    def speeds(figures):
        return {(4096 << step, "time per token"): ms for step, ms in enumerate(figures)}

    assert bool(outliers.flags("m", speeds(own), [speeds(peer) for peer in peers], {})) == flagged
