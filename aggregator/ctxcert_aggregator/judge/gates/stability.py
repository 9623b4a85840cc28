"""The gate `stability`: no errors, and nothing that keeps growing over repeats."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ctxcert.messages import label
from ctxcert.text.units import format_bytes, format_ms
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.device_checks import device_fault
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import WARM
from ctxcert_aggregator.judge.turns import FULL_OUTPUT, completed, undisturbed

_FAULTS = (pb.ERROR_KIND_BACKEND, pb.ERROR_KIND_PROTOCOL, pb.ERROR_KIND_CALLER)
_LEAST_REPEATS = 20
_LATENCY_GROWTH = 1.5
_MEMORY_GROWTH = 1.1
_NOISE_MS = 250  # contenox delivers output on a 200 ms poll


class _Growth(NamedTuple):
    """The medians of the first and the last quarter."""

    start: float
    end: float


def check(tier: Tier) -> Finding:
    samples = tier.samples()
    for sample in samples + tier.evidence.short_context:
        if _is_fault(sample):
            kind = label(pb.TurnKind, sample.kind)
            return Finding(FAIL, f"A {kind} turn failed, and none may: {sample.error.message}; see the backend's log.")
    warm = undisturbed(tier.samples(WARM))
    if sentence := device_fault(samples) or _slowing(warm) or _leaking(warm):
        return Finding(FAIL, sentence)

    count = sum(1 for sample in samples if completed(sample))
    if not count:
        return Finding(INCONCLUSIVE, "No turn was completed.")
    if len(warm) < _LEAST_REPEATS:
        return Finding(PASS, f"{count} turns ended without an error.")
    return Finding(PASS, f"{count} turns ended without an error, and neither time nor memory kept growing.")


def _is_fault(sample: Sample) -> bool:
    """Return whether a turn's error counts. One of contenox's one-shot command does not, as no claim rests on that."""
    if sample.error.kind not in _FAULTS:
        return False
    return not (sample.caller == pb.CALLER_ONE_SHOT and sample.error.kind == pb.ERROR_KIND_CALLER)


def _slowing(turns: Sequence[Sample]) -> str | None:
    """Say so if the turns of full length kept taking longer."""
    times = [turn.turn_ms for turn in turns if turn.completion_tokens >= FULL_OUTPUT * turn.output_cap_tokens]
    growth = _steady_growth(times, _LATENCY_GROWTH)
    if not growth or growth.end - growth.start < _NOISE_MS:
        return None
    return (
        f"Warm turns kept slowing, from {format_ms(growth.start)} to {format_ms(growth.end)} over {len(times)} "
        f"repeats, and {_LATENCY_GROWTH} times is the limit; check cooling, swap and the backend's cache."
    )


def _leaking(turns: Sequence[Sample]) -> str | None:
    """Say so if the backend's memory kept growing."""
    with_reading = [turn for turn in turns if turn.reading.HasField("backend_memory_bytes")]
    sizes = [turn.reading.backend_memory_bytes for turn in with_reading]
    growth = _steady_growth(sizes, _MEMORY_GROWTH)
    if not growth or not _steady_growth(_sizes_within_contexts(with_reading), _MEMORY_GROWTH):
        return None
    return (
        f"The backend's memory kept growing, from {format_bytes(growth.start)} to {format_bytes(growth.end)} over "
        f"{len(sizes)} like turns, and {_MEMORY_GROWTH} times is the limit; try another version of it."
    )


def _sizes_within_contexts(turns: Sequence[Sample]) -> list[float]:
    """Return the memory readings without the growth from one stable context to the next, which is a cache filling."""
    sizes = [turns[0].reading.backend_memory_bytes]
    for before, after in itertools.pairwise(turns):
        if before.nonce == after.nonce and before.run_id == after.run_id:
            step = after.reading.backend_memory_bytes - before.reading.backend_memory_bytes
            sizes.append(sizes[-1] + step)
    return sizes


def _steady_growth(values: Sequence[float], factor: float) -> _Growth | None:
    """Return the growth if it reached the factor and every quarter had a fair part in it. One jump is no runaway."""
    count = len(values)
    if count < _LEAST_REPEATS:
        return None
    quarters = [values[index * count // 4 : (index + 1) * count // 4] for index in range(4)]
    medians = [statistics.median(quarter) for quarter in quarters]
    growth = _Growth(start=medians[0], end=medians[-1])
    least_rise = (factor - 1) * growth.start / 10
    every_quarter_rose = all(after - before > least_rise for before, after in itertools.pairwise(medians))
    if every_quarter_rose and growth.end >= factor * growth.start:
        return growth
    return None
