"""What the judge is given, and the verdicts that it can reach."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ctxcert.v1 import record_pb2
from ctxcert.v1.bundle_pb2 import Basis, PooledProbes
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert.v1.run_pb2 import STAGE_EXTRA, Run
from ctxcert.v1.sample_pb2 import Error, Sample, TurnKind

PASS = record_pb2.VERDICT_PASS
FAIL = record_pb2.VERDICT_FAIL
INCONCLUSIVE = record_pb2.VERDICT_INCONCLUSIVE
NOT_RUN = record_pb2.VERDICT_NOT_RUN


class Climb(enum.Flag):
    """Cold and warm turns climb the ladder separately, and each stops at the first tier that it does not pass."""

    COLD = enum.auto()
    WARM = enum.auto()
    BOTH = COLD | WARM


CLIMBS = (Climb.COLD, Climb.WARM)


@dataclass(frozen=True)
class PastRun:
    """A run that was assigned, and the error that ended it, if any."""

    run: Run
    error: Error | None = None
    earlier_job: bool = False  # its samples count, but its errors are not held against this attempt
    cut_short: bool = False  # it was stopped for a reason outside the cell


@dataclass(frozen=True)
class Evidence:
    """Everything that is known of one cell under one profile."""

    cell: Cell
    profile: Profile
    level: Level.ValueType
    samples: Sequence[Sample]  # in the order taken
    runs: Sequence[PastRun] = ()
    may_climb: bool = True  # a larger tier may yet be measured, and settle what a smaller one cannot show
    earlier_errors: Sequence[record_pb2.EarlierErrors] = ()  # of the same cell, outside these samples
    spots: Sequence[Sample] = ()  # the recent spot checks of this node's cell, oldest first
    # The number of the first document to plan with. It differs from series to series, so that luck does not repeat.
    first_document: int = 0
    stored_runs: int = 0  # so many of the first runs were there before this job
    rejudged: record_pb2.Record | None = None  # the record whose samples these are, when only its profile has changed
    basis: Basis | None = None  # with one, a single round may do
    pool: Sequence[PooledProbes] = ()  # the probes of other series, on this node and on identical ones
    out_of_time: bool = False  # the operator's time ran out before the ladder was finished
    ceiling: int | None = None  # for planning against a deadline: no tier above this one is climbed
    # The runs that followed a ladder, and their samples. They are moved here from `runs` and `samples`.
    extra_runs: Sequence[PastRun] = ()
    extra_samples: Sequence[Sample] = ()

    def __post_init__(self) -> None:
        """Set the extra runs apart, so that no gate can see them, whoever put the evidence together."""
        extra = [past for past in self.runs if past.run.stage == STAGE_EXTRA]
        if not extra:
            return
        ids = {past.run.id for past in extra}
        parted = {
            "runs": [past for past in self.runs if past.run.id not in ids],
            "samples": [sample for sample in self.samples if sample.run_id not in ids],
            "stored_runs": sum(1 for past in self.runs[: self.stored_runs] if past.run.id not in ids),
            "extra_runs": [*self.extra_runs, *extra],
            "extra_samples": [*self.extra_samples, *(sample for sample in self.samples if sample.run_id in ids)],
        }
        for name, value in parted.items():
            object.__setattr__(self, name, value)

    def at(self, tier: int, *kinds: TurnKind.ValueType) -> list[Sample]:
        """Return a tier's samples of the given kinds, or all of them when no kind is given."""
        samples = self._by_tier[tier]
        if not kinds:
            return list(samples)
        key = ("samples", tier, kinds)
        if key not in self.worked_out:
            self.worked_out[key] = [sample for sample in samples if sample.kind in kinds]
        return list(self.worked_out[key])

    @property
    def short_context(self) -> list[Sample]:
        """The samples that measure the model's own score. They belong to no tier."""
        return self._by_tier[None]

    @cached_property
    def windows(self) -> set[int]:
        """The sizes of the windows that any turn was served in."""
        return {sample.window_tokens for sample in self.samples} - {0}

    @cached_property
    def stored(self) -> "Evidence":
        """The part that was there before this job."""
        return self._of_runs(self.runs[: self.stored_runs])

    @cached_property
    def fresh(self) -> "Evidence":
        """The part that was measured since."""
        return self._of_runs(self.runs[self.stored_runs :])

    def _of_runs(self, runs: Sequence[PastRun]) -> "Evidence":
        run_ids = {past.run.id for past in runs}
        samples = [sample for sample in self.samples if sample.run_id in run_ids]
        return replace(self, runs=runs, samples=samples, stored_runs=0)

    @cached_property
    def worked_out(self) -> dict[Hashable, Any]:
        """A place to keep what follows from this evidence alone, so that it is worked out once."""
        return {}

    @cached_property
    def _by_tier(self) -> dict[int | None, list[Sample]]:
        groups = defaultdict(list)
        for sample in self.samples:
            tier = None if sample.short_context else sample.tier_tokens
            groups[tier].append(sample)
        return groups
