"""A record's remarks: what an operator should know, though it passes or fails nothing."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctxcert.facts import number_of, text_of
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_MEASURED
from ctxcert.v1.hardware_pb2 import THROTTLE_POWER_CAP, THROTTLE_THERMAL
from ctxcert.v1.sample_pb2 import CALLER_ONE_SHOT, Sample
from ctxcert_aggregator.judge.physics import decode_bound
from ctxcert_aggregator.judge.samples.buffering import held_back, outran_backend
from ctxcert_aggregator.judge.samples.device_checks import DISTURBING_SHARE, other_processes, others_share
from ctxcert_aggregator.judge.samples.reloads import LOADS_THAT_RECUR, how_to_keep_loaded, reloaded
from ctxcert_aggregator.judge.turn_kinds import TIMED

_THROTTLE_CAUSES = {THROTTLE_THERMAL: "heat", THROTTLE_POWER_CAP: "its power limit"}


class _Link(NamedTuple):
    generation: int
    width: int


class _Pace(NamedTuple):
    """A turn's time per token, beside the least that the bandwidth allows."""

    share_of_bound: float
    took_ms: float
    bound_ms: float


def remarks(cell: Cell, samples: Sequence[Sample]) -> list[str]:
    """Return the remarks, one sentence each."""
    return [
        *_slow_links(cell, samples),
        *_throttling(samples),
        *_faster_than_bound(cell, samples),
        *_one_shot_failure(samples),
        *_other_processes(samples),
        *_loads(cell, samples),
        *_buffering(samples),
        *_rate_limits(samples),
    ]


def _slow_links(cell: Cell, samples: Sequence[Sample]) -> Iterator[str]:
    for device in cell.devices:
        name = text_of(device.facts, "id")
        generation = number_of(device.facts, "pcie_generation")
        width = number_of(device.facts, "pcie_width")
        best = _best_link(name, samples)
        if not (best and generation and width):
            continue
        if best.generation < generation or best.width < width:
            yield (
                f"Under load, device {name} ran at PCIe {best.generation}.0 x{best.width} though it can do PCIe "
                f"{generation:.1f} x{width:.0f}; check its slot and riser."
            )


def _best_link(device_id: str | None, samples: Sequence[Sample]) -> _Link | None:
    """Return the best link that a device had in any turn, since a link takes a moment to wake."""
    links = []
    for sample in samples:
        for state in sample.reading.devices:
            if state.id == device_id and state.pcie_generation and state.pcie_width:
                links.append(_Link(state.pcie_generation, state.pcie_width))
    return max(links, default=None)


def _throttling(samples: Sequence[Sample]) -> Iterator[str]:
    watched = [sample for sample in samples if sample.reading.devices]
    for throttle, cause in _THROTTLE_CAUSES.items():
        slowed = [sample for sample in watched if any(throttle in state.throttles for state in sample.reading.devices)]
        if slowed:
            yield f"A device was slowed by {cause} in {len(slowed)} of {len(watched)} turns."


def _faster_than_bound(cell: Cell, samples: Sequence[Sample]) -> Iterator[str]:
    """Remark on the first tier that decoded faster than a published bandwidth allows."""
    bandwidth = cell.facts.get("memory_bandwidth_gb_s")
    if bandwidth is None or bandwidth.source == FACT_SOURCE_MEASURED:
        return
    for tier in sorted({sample.tier_tokens for sample in samples}):
        pace = _median_pace(cell, tier, samples)
        if pace and pace.share_of_bound < 1:
            yield (
                f"At {format_tokens(tier)} a token took {format_ms(pace.took_ms)}, faster than the bound of "
                f"{format_ms(pace.bound_ms)} that the memory bandwidth allows. Speculative decoding, a model "
                "that fits in cache or a proxy that buffers would explain it; otherwise the hardware or model facts "
                "are wrong."
            )
            return


def _median_pace(cell: Cell, tier: int, samples: Sequence[Sample]) -> _Pace | None:
    """Return the pace of a tier's median turn, so that one burst of buffered output raises no alarm."""
    paces = []
    for sample in samples:
        took_ms = sample.decode_ms_per_token
        if sample.tier_tokens != tier or not took_ms:
            continue
        if bound := decode_bound(cell, sample.prompt_tokens or tier):
            paces.append(_Pace(took_ms / bound.ms_per_token, took_ms, bound.ms_per_token))
    if not paces:
        return None
    return sorted(paces)[len(paces) // 2]


def _one_shot_failure(samples: Sequence[Sample]) -> Iterator[str]:
    for sample in samples:
        if sample.caller == CALLER_ONE_SHOT and sample.HasField("error"):
            yield f"A one-shot turn failed: {sample.error.message}."
            return


def _other_processes(samples: Sequence[Sample]) -> Iterator[str]:
    disturbed = [sample for sample in samples if others_share(sample) >= DISTURBING_SHARE]
    if disturbed:
        share = statistics.median(others_share(sample) for sample in disturbed)
        yield (
            f"Other processes{other_processes(disturbed)} took about {share:.0%} of a device in {len(disturbed)} of "
            f"{len(samples)} turns."
        )


def _loads(cell: Cell, samples: Sequence[Sample]) -> Iterator[str]:
    # A run may have to open the model with its own window. Its first turn, if untimed, then costs no user anything.
    loads = [sample for sample in reloaded(samples) if sample.index > 0 or sample.kind in TIMED]
    if not loads:
        return
    took = format_ms(statistics.median_low(sample.load_ms for sample in loads))
    if len(loads) < LOADS_THAT_RECUR:
        yield f"One turn had to wait {took} for the model to load. A cold turn's times leave a single load out."
    else:
        yield (
            f"The model was loaded again in {len(loads)} of {len(samples)} turns, which took about {took} each. "
            f"Where that recurs within a tier, it is part of the turns' times; {how_to_keep_loaded(cell)}."
        )


def _buffering(samples: Sequence[Sample]) -> Iterator[str]:
    """Remark on the first tier whose output was held back."""
    for tier in sorted({sample.tier_tokens for sample in samples}):
        turns = [sample for sample in samples if sample.tier_tokens == tier and not sample.short_context]
        if held := held_back(turns):
            yield (
                f"At {format_tokens(tier)} a long answer began {format_ms(held.wait_ms)} later than a short one, and "
                f"then took {format_ms(held.streamed_ms)}. That looks like buffering by a proxy, so the stream's own "
                "time per token was not believed."
            )
            return
        if rushed := [turn for turn in turns if outran_backend(turn)]:
            yield (
                f"At {format_tokens(tier)} an answer that took the backend {format_ms(rushed[-1].decode_ms)} arrived "
                f"within {format_ms(rushed[-1].streamed_ms)}. That looks like buffering by a proxy."
            )
            return


def _rate_limits(samples: Sequence[Sample]) -> Iterator[str]:
    if limited := sum(sample.rate_limited for sample in samples):
        yield f"A rate limit (HTTP 429) held up {limited} of {len(samples)} turns, and their times include the wait."
