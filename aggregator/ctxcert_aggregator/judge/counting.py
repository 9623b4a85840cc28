"""How many turns it takes to pass or fail, and what a pass then proves.

The confirming rules are likelihood-ratio tests between a cell that misses 5% of its turns and one that
misses 0.5%. They give the same verdict whatever the order of the turns.
"""

import enum
import math
from dataclasses import dataclass

from ctxcert.v1.record_pb2 import Verdict
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS

TOLERATED_MISS_RATE = 0.05  # the budgets are for p95


class Strictness(enum.Enum):
    """How much evidence a climb has to show at a tier."""

    SCREEN = enum.auto()
    CONFIRM = enum.auto()
    # A higher tier was tried first. Each further try is another chance to be lucky, so it has to show more.
    CONFIRM_AGAIN = enum.auto()


@dataclass(frozen=True)
class Rule:
    """A sequential test on counts of hits and misses."""

    turns: tuple[int, ...]  # needed to pass with no miss, with one, and so on; one more miss fails

    def fails(self, misses: int) -> bool:
        return misses >= len(self.turns)

    def verdict(self, hits: int, misses: int) -> Verdict.ValueType:
        if self.fails(misses):
            return FAIL
        if self.lacking(hits, misses):
            return INCONCLUSIVE
        return PASS

    def lacking(self, hits: int, misses: int) -> int:
        """Return how many more hits would pass."""
        return max(0, self.turns[misses] - hits - misses)

    def chance_to_pass(self, miss_rate: float, most_misses: int | None = None) -> float:
        """Return the chance that independent turns pass, with at most so many misses."""
        if most_misses is None:
            most_misses = len(self.turns) - 1
        undecided = [0.0] * len(self.turns)  # the chance to be still undecided, by misses so far
        undecided[0] = 1.0
        passed = 0.0
        for turn in range(1, self.turns[most_misses] + 1):
            undecided = _after_a_turn(undecided, miss_rate)
            for misses, needed in enumerate(self.turns):
                if turn == needed:
                    passed += undecided[misses]
                    undecided[misses] = 0.0
        return passed

    def confidence(self, misses: int) -> float:
        """Return the confidence of a pass with so many misses. It is rounded down, so that it is never overstated."""
        exact = 1 - self.chance_to_pass(TOLERATED_MISS_RATE, misses)
        return math.floor(1000 * exact) / 1000


def _after_a_turn(chances: list[float], miss_rate: float) -> list[float]:
    after = [chance * (1 - miss_rate) for chance in chances]
    for misses in range(1, len(chances)):
        after[misses] += chances[misses - 1] * miss_rate
    return after


SCREEN_COLD = Rule((1, 2))
CONFIRM_COLD = Rule((5, 6))

SCREEN_WARM = Rule((3, 4, 5))
CONFIRM_WARM = Rule((65, 116, 167))
CONFIRM_WARM_AGAIN = Rule((100, 151, 202))

# These count whole conversations. One with a miss in it is not whole, so a miss does not raise the number.
SCREEN_CONVERSATIONS = Rule((1, 1))
CONFIRM_CONVERSATIONS = Rule((3, 3))
