"""How many turns it takes to pass or fail, and what a pass then proves.

The confirming rules are likelihood-ratio tests between a cell that misses 5% of its turns and one that
misses 0.5%. They give the same verdict whatever the order of the turns.
"""

import math
from dataclasses import dataclass

from ctxcert.v1.record_pb2 import Verdict
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS

TOLERATED_MISS_RATE = 0.05  # the budgets are for p95


@dataclass(frozen=True)
class Rule:
    turns: tuple[int, ...]  # needed to pass with no miss, with one, and so on; one more miss fails

    def verdict(self, hits: int, misses: int) -> Verdict.ValueType:
        if misses >= len(self.turns):
            return FAIL
        return INCONCLUSIVE if self.lacking(hits, misses) else PASS

    def lacking(self, hits: int, misses: int) -> int:
        return max(0, self.turns[misses] - hits - misses)

    def chance_to_pass(self, miss_rate: float, most_misses: int | None = None) -> float:
        """For independent turns, counting only passes with at most so many misses."""
        running = [1.0] + [0.0] * (len(self.turns) - 1)  # the chance to be undecided, by misses so far
        passed = 0.0
        last = len(self.turns) - 1 if most_misses is None else most_misses
        for turn in range(1, self.turns[last] + 1):
            running = [
                chance * (1 - miss_rate) + (running[misses - 1] * miss_rate if misses else 0)
                for misses, chance in enumerate(running)
            ]
            for misses, needed in enumerate(self.turns):
                if turn == needed:
                    passed, running[misses] = passed + running[misses], 0.0
        return passed

    def confidence(self, misses: int) -> float:
        """Rounded down, so that the record never overstates it."""
        return math.floor(1000 * (1 - self.chance_to_pass(TOLERATED_MISS_RATE, misses))) / 1000


SCREEN_COLD = Rule((1, 2))
SCREEN_WARM = Rule((3, 4, 5))
CONFIRM_COLD = Rule((5, 6))
CONFIRM_CONVERSATIONS = 3
CONFIRM_WARM = Rule((65, 116, 167))
# Each further tier that is tried is another chance to be lucky.
CONFIRM_WARM_AGAIN = Rule((100, 151, 202))
