"""What the judge is given, and what each gate gives back."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxcert.v1 import record_pb2
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert.v1.run_pb2 import Run, Step
from ctxcert.v1.sample_pb2 import Error, Sample, TurnKind
from ctxcert_aggregator.judge import device_checks

PASS, FAIL = record_pb2.VERDICT_PASS, record_pb2.VERDICT_FAIL
INCONCLUSIVE, NOT_RUN = record_pb2.VERDICT_INCONCLUSIVE, record_pb2.VERDICT_NOT_RUN


class Climb(enum.Flag):
    COLD = enum.auto()
    WARM = enum.auto()
    BOTH = COLD | WARM


@dataclass(frozen=True)
class PastRun:
    run: Run
    error: Error | None = None
    earlier_job: bool = False  # its samples count, but its troubles are not held against this attempt


@dataclass(frozen=True)
class Evidence:
    cell: Cell
    profile: Profile
    level: Level.ValueType
    samples: Sequence[Sample]  # in the order taken
    runs: Sequence[PastRun] = ()

    def at(self, tier: int, *kinds: TurnKind.ValueType) -> list[Sample]:
        """A tier's samples, of some kinds or of all."""
        return [sample for sample in self._by_tier[tier] if not kinds or sample.kind in kinds]

    @property
    def short_context(self) -> list[Sample]:
        return self._by_tier[None]

    @cached_property
    def _by_tier(self) -> dict[int | None, list[Sample]]:
        groups = defaultdict(list)
        for sample in self.samples:
            groups[None if sample.short_context else sample.tier_tokens].append(sample)
        return groups


@dataclass(frozen=True)
class Need:
    """The step that would move an open check on."""

    step: Step
    short_context: bool = False
    documents: int = 1  # that it is sure to be needed on, counting up from its own


@dataclass(frozen=True)
class Check:
    gate: str
    verdict: record_pb2.Verdict.ValueType
    sentence: str
    stops: Climb = Climb.BOTH
    need: Need | None = None


def disturbance(sample: Sample) -> str | None:
    """Why a sample's timing is set aside. Its own slowness is never a reason."""
    return sample.disturbance or device_checks.disturbance(sample)
