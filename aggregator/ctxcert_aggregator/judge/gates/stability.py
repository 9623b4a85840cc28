"""The gate `stability`: no errors, and nothing that keeps growing over repeats."""

import itertools
import statistics
from collections.abc import Sequence

from ctxcert.messages import label
from ctxcert.text.units import format_bytes, format_ms
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.device_checks import device_fault
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Check, Evidence, disturbance
from ctxcert_aggregator.judge.turns import FULL_OUTPUT, completed

_FAULTS = (pb.ERROR_KIND_BACKEND, pb.ERROR_KIND_PROTOCOL, pb.ERROR_KIND_CALLER)
_LEAST_REPEATS = 20
_LATENCY_GROWTH, _MEMORY_GROWTH = 1.5, 1.1
_NOISE_MS = 250  # contenox delivers output on a 200 ms poll


def check(evidence: Evidence, tier: int) -> Check:
    samples = evidence.at(tier)
    if faults := [turn for turn in (*samples, *evidence.short_context) if _is_fault(turn)]:
        kind = label(pb.TurnKind, faults[0].kind)
        cause = faults[0].error.message
        return Check("stability", FAIL, f"A {kind} turn failed, and none may: {cause}; see the backend's log.")
    warm = [turn for turn in samples if turn.kind == pb.TURN_KIND_WARM and completed(turn) and not disturbance(turn)]
    if sentence := device_fault(samples) or _slowing(warm) or _leaking(warm):
        return Check("stability", FAIL, sentence)
    count = sum(map(completed, samples))
    if not count:
        return Check("stability", INCONCLUSIVE, "No turn was completed.")
    growth = ", and neither time nor memory kept growing" if len(warm) >= _LEAST_REPEATS else ""
    return Check("stability", PASS, f"{count} turns ended without an error{growth}.")


def _is_fault(turn: Sample) -> bool:
    """That contenox's one-shot command does not work is reported, but no claim rests on it."""
    one_shots_own = turn.caller == pb.CALLER_ONE_SHOT and turn.error.kind == pb.ERROR_KIND_CALLER
    return turn.error.kind in _FAULTS and not one_shots_own


def _slowing(turns: Sequence[Sample]) -> str | None:
    times = [turn.turn_ms for turn in turns if turn.completion_tokens >= FULL_OUTPUT * turn.output_cap_tokens]
    growth = _steady_growth(times, _LATENCY_GROWTH)
    if not growth or growth[1] - growth[0] < _NOISE_MS:
        return None
    return (
        f"Warm turns kept slowing, from {format_ms(growth[0])} to {format_ms(growth[1])} over {len(times)} "
        f"repeats, and {_LATENCY_GROWTH} times is the limit; check cooling, swap and the backend's cache."
    )


def _leaking(turns: Sequence[Sample]) -> str | None:
    """Growth from one stable context to the next is a prompt cache filling up, so only that within one counts."""
    read = [turn for turn in turns if turn.reading.HasField("backend_memory_bytes")]
    sizes = [turn.reading.backend_memory_bytes for turn in read]
    steps = [
        after.reading.backend_memory_bytes - before.reading.backend_memory_bytes
        for before, after in itertools.pairwise(read)
        if before.nonce == after.nonce and before.run_id == after.run_id
    ]
    growth = _steady_growth(sizes, _MEMORY_GROWTH)
    if not growth or not _steady_growth(list(itertools.accumulate([sizes[0], *steps])), _MEMORY_GROWTH):
        return None
    return (
        f"The backend's memory kept growing, from {format_bytes(growth[0])} to {format_bytes(growth[1])} over "
        f"{len(sizes)} like turns, and {_MEMORY_GROWTH} times is the limit; try another version of it."
    )


def _steady_growth(values: Sequence[float], factor: float) -> tuple[float, float] | None:
    """The first and last quarters' medians, if every quarter rose by a fair part. One jump is no runaway."""
    if len(values) < _LEAST_REPEATS:
        return None
    medians = [statistics.median(values[i * len(values) // 4 : (i + 1) * len(values) // 4]) for i in range(4)]
    least_rise = (factor - 1) * medians[0] / 10
    rising = all(after - before > least_rise for before, after in itertools.pairwise(medians))
    return (medians[0], medians[-1]) if rising and medians[-1] >= factor * medians[0] else None
