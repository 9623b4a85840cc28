"""Marking each figure that two records share: better, worse or within noise."""

import math
import statistics
from dataclasses import dataclass, replace

from ctxcert.facts import text_of
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH
from ctxcert.v1.record_pb2 import Record, TierResult
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.judge.gates.table import GATES
from ctxcert_aggregator.judge.samples.sources import CONFIRMATION
from ctxcert_aggregator.judge.tier import TOO_CLOSE
from ctxcert_aggregator.report import comparability, figures, noise
from ctxcert_aggregator.report.figures import CLIMBS, FIRST_OUTPUT, METRICS, TIME_PER_TOKEN
from ctxcert_aggregator.report.readings import CONTEXT, FITS, HELD, OVERALL, QUALITY, TIME, Key, Reading, readings_of
from ctxcert_aggregator.report.view import RecordView

BETTER = "better"
WORSE = "worse"
WITHIN_NOISE = "within noise"
UNCLEAR = "unclear"  # the records cannot tell

# Smaller changes are noise, whatever their share. contenox polls for output every 200 ms.
_LEAST_MS_THROUGH_CONTENOX = 250
_LEAST_MS_RAW = 25
_LEAST_MS_PER_TOKEN = 0.1
_HELD_NOISE = 0.02
_HELD_NOISE_BYTES = 128 * 2**20
_NEEDED_NOISE = 0.01
_TURNS_TO_OUTVOTE_A_STALL = 3
# Prefill and decode, over the whole ladder. They show a slowdown that is too small for any one tier's few turns.
_OVERALL_KEYS = [Key(OVERALL, FIRST_OUTPUT.field, turns="cold"), Key(OVERALL, TIME_PER_TOKEN.field)]
_LEAST_PARTS = 3
_LEAST_PART = 5  # times the smallest change that counts. A shorter time moves in steps that are too coarse.
# These gates fail a tier whatever the budgets are.
_BUDGET_FREE_GATES = {gate.name for gate in GATES if gate.disproves_other_profiles}


@dataclass(frozen=True)
class Change:
    """One figure in the baseline and in another record."""

    a: Reading
    b: Reading
    mark: str
    noise: float | None = None  # for a time or a size, the rise that chance explains, as a share

    @property
    def ratio(self) -> float | None:
        """B over A, if both are exact."""
        if self.a.is_lower_bound or self.b.is_lower_bound or not self.a.value:
            return None
        return self.b.value / self.a.value


def changes_between(a: RecordView, b: RecordView, pairs: int = 1) -> dict[Key, Change]:
    """Return a change for each figure that both records have. `pairs` is how many such calls make one comparison."""
    in_a = readings_of(a)
    in_b = readings_of(b)
    shared = [key for key in in_a if key in in_b]
    critical = noise.critical_score(pairs * sum(key.group in (TIME, QUALITY) for key in shared))
    jitters = {}
    for metric in METRICS:
        readings = [each for key, each in [*in_a.items(), *in_b.items()] if key.figure == metric.field]
        jitters[metric.field] = noise.pooled_jitter([each.times for each in readings])

    changes = {}
    for key in shared:
        old = in_a[key]
        new = in_b[key]
        if key.group == CONTEXT:
            changes[key] = Change(old, new, _context_mark(key, old, new, a.record, b.record))
        elif key.group == TIME:
            by_chance = noise.time_noise([(old.times, new.times)], jitters[key.figure], critical)
            changes[key] = _lower_is_better(old, new, by_chance, least=_least_ms(key, a.record))
        elif key.group == QUALITY:
            changes[key] = Change(old, new, _quality_mark(old, new, critical))
        else:
            changes[key] = _memory_change(key, old, new, a.record, b.record)
    for key in [key for key in changes if _may_be_a_stall(key, changes)]:
        changes[key] = replace(changes[key], mark=UNCLEAR)
    for key in _OVERALL_KEYS:
        parts = _parts_of(key, changes, _least_ms(key, a.record))
        if len(parts) >= _LEAST_PARTS:
            changes[key] = _overall(parts, jitters[key.figure], noise.critical_score(pairs * len(_OVERALL_KEYS)))
    return changes


def _parts_of(overall: Key, changes: dict[Key, Change], least_ms: float) -> list[Change]:
    """Return the changes in time that an overall figure sums up."""
    return [
        change
        for key, change in changes.items()
        if (key.group, key.figure) == (TIME, overall.figure)
        and overall.turns in (None, key.turns)
        and change.ratio
        and change.a.value >= _LEAST_PART * least_ms
    ]


def _overall(parts: list[Change], jitter: noise.Jitter, critical: float) -> Change:
    """Return the median change, as one from 1. Unlike a mean, it is not moved by one stall."""
    ratio = statistics.median(part.b.value / part.a.value for part in parts)
    by_chance = noise.time_noise([(part.a.times, part.b.times) for part in parts], jitter, critical)
    return _lower_is_better(Reading(1, ""), Reading(ratio, ""), by_chance)


def _lower_is_better(a: Reading, b: Reading, share: float, least: float = 0) -> Change:
    """Mark a time or a size, of which a rise by `share` or by `least` is noise."""

    def is_above(high: Reading, low: Reading) -> bool:
        return not low.is_lower_bound and high.value - low.value > max(share * low.value, least)

    if is_above(b, a):
        mark = WORSE
    elif is_above(a, b):
        mark = BETTER
    elif a.is_lower_bound or b.is_lower_bound:
        mark = UNCLEAR
    else:
        mark = WITHIN_NOISE
    return Change(a, b, mark, noise=max(share, least / a.value) if a.value else None)


def _least_ms(key: Key, record: Record) -> float:
    if key.figure == TIME_PER_TOKEN.field:
        return _LEAST_MS_PER_TOKEN
    if record.result_class == RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        return _LEAST_MS_THROUGH_CONTENOX
    return _LEAST_MS_RAW


def _may_be_a_stall(key: Key, changes: dict[Key, Change]) -> bool:
    """Return whether a changed time rests on a turn or two, and the next tier shows under half of that change."""
    change = changes[key]
    if key.group != TIME or change.mark not in (BETTER, WORSE):
        return False
    slower = change.b if change.mark == WORSE else change.a
    if slower.times.count >= _TURNS_TO_OUTVOTE_A_STALL:
        return False
    # The times are in the order of their tiers.
    same_figure = [other for other in changes if (other.figure, other.turns) == (key.figure, key.turns)]
    higher = same_figure[same_figure.index(key) + 1 :]
    if not higher:
        return False
    above = changes[higher[0]]
    if above.ratio is None or above.mark == change.mark or not change.a.value:
        return False
    halfway = math.sqrt(change.b.value / change.a.value)
    return above.ratio < halfway if change.mark == WORSE else above.ratio > halfway


def _quality_mark(a: Reading, b: Reading, critical: float) -> str:
    alike = [(score, b.scores[asked]) for asked, score in a.scores.items() if asked in b.scores]
    if not alike:
        return UNCLEAR
    errors = noise.score_change(alike)
    if abs(errors) <= critical:
        return WITHIN_NOISE
    return BETTER if errors > 0 else WORSE


def _memory_change(key: Key, old: Reading, new: Reading, a: Record, b: Record) -> Change:
    if key.figure == HELD:
        change = _lower_is_better(old, new, _HELD_NOISE, _HELD_NOISE_BYTES)
        # On a CPU the figure also counts the contexts that the server has kept from earlier runs.
        is_alike = _is_wholly_on_gpu(a) and _is_wholly_on_gpu(b)
    else:
        change = _lower_is_better(old, new, _NEEDED_NOISE)
        is_alike = _is_sized_by_backend(a) == _is_sized_by_backend(b)
    if is_alike or change.mark == WITHIN_NOISE:
        return change
    return replace(change, mark=UNCLEAR)


def _is_wholly_on_gpu(record: Record) -> bool:
    facts = record.cell.facts
    return text_of(facts, "device_kind") == "gpu" and text_of(facts, "offload") not in ("partial", "none")


def _is_sized_by_backend(record: Record) -> bool:
    need = physics.memory_need(record.cell, 1)
    return need is not None and need.resolved


def _context_mark(key: Key, old: Reading, new: Reading, a: Record, b: Record) -> str:
    is_loss = new.value < old.value
    shorter, longer = (new, old) if is_loss else (old, new)
    stopped = b if is_loss else a
    lacked = [tier for tier in stopped.tiers if shorter.value < tier.tokens <= longer.value]
    mark = WORSE if is_loss else BETTER
    if comparability.caveats(a, b):
        is_disproved = key.figure != FITS and any(_BUDGET_FREE_GATES.intersection(tier.failed_gates) for tier in lacked)
        return mark if is_disproved else UNCLEAR
    if new.value == old.value:
        return WITHIN_NOISE
    if shorter.is_lower_bound:
        return UNCLEAR
    if key.figure in CLIMBS and any(source.what == CONFIRMATION for source in stopped.borrowed):
        return UNCLEAR  # a renewal claims its certified tier alone
    if lacked and all(_was_too_close(tier, key) for tier in lacked):
        return WITHIN_NOISE
    return mark


def _was_too_close(tier: TierResult, key: Key) -> bool:
    """Return whether a tier failed no gate and was too close to the budget, so that the next run may grant it."""
    if key.figure in CLIMBS:
        gates = figures.gates_of_climb(tier, key.figure)
        failed = figures.failed_gates(tier, key.figure)
    else:
        gates = list(tier.gates)
        failed = list(tier.failed_gates)
    return not failed and any(gate.code == TOO_CLOSE for gate in gates)
