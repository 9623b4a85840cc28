"""Which samples of a run that is still going are a reason to judge its job again.

The whole job is judged when the run ends, whatever is decided here. Judging earlier only lets the run stop sooner.
"""

import statistics

from ctxcert.messages import measured
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.samples.device_checks import device_fault
from ctxcert_aggregator.judge.samples.scoring import TimeFigure, limits
from ctxcert_aggregator.judge.samples.turns import completed, input_was_cut
from ctxcert_aggregator.judge.turn_kinds import TIMED, WARM

_MOST_TURNS_UNJUDGED = 100
_MOST_WRONG_ANSWERS = 12  # a sound model gives one now and then
_USUAL_TURNS = 20  # the first of a tier, since a slowdown that lasts must not become the usual
_SLOWER = 1.5  # the gate `stability` takes less than this for no slowdown
_NOISE_MS = 250
_FIELDS = {
    TimeFigure.FIRST_OUTPUT: "first_output_ms",
    TimeFigure.DECODE: "decode_ms_per_token",
    TimeFigure.TURN: "turn_ms",
}


class Lookout:
    """Looks at each sample of one run by itself, and counts those that have come since the job was last judged."""

    def __init__(self, evidence: Evidence, tier: int) -> None:
        self._profile = evidence.profile
        self._turns = 0
        self._wrong_answers = 0
        self._slow_ms: dict[str, float] = {}  # for a warm turn, by field
        first_turns = [turn for turn in evidence.at(tier, WARM) if completed(turn)][:_USUAL_TURNS]
        if first_turns:
            for name in ("first_output_ms", "turn_ms"):
                usual_ms = statistics.median(getattr(turn, name) for turn in first_turns)
                self._slow_ms[name] = max(_SLOWER * usual_ms, usual_ms + _NOISE_MS)

    def wants_judging(self, sample: Sample) -> bool:
        """Count a sample, and return whether the job should be judged now."""
        self._turns += 1
        if sample.HasField("probe") and measured(sample.probe, "answered") != sample.probe.expected:
            self._wrong_answers += 1
        if self._turns >= _MOST_TURNS_UNJUDGED or self._wrong_answers >= _MOST_WRONG_ANSWERS:
            return True
        return _shows_fault(sample) or self._is_late(sample) or self._is_slow(sample)

    def _is_late(self, sample: Sample) -> bool:
        if sample.kind not in TIMED:
            return False
        budgets = limits(self._profile, sample.kind)
        return any(getattr(sample, name) > budgets[figure] for figure, name in _FIELDS.items())

    def _is_slow(self, sample: Sample) -> bool:
        return sample.kind == WARM and any(getattr(sample, name) > ms for name, ms in self._slow_ms.items())


def _shows_fault(sample: Sample) -> bool:
    if not completed(sample) or input_was_cut(sample):
        return True
    return bool(sample.company.facts_of_others or device_fault([sample]))
