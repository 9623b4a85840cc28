"""What the driver's readings say about a turn. A reading that is absent proves nothing either way."""

import re
from collections.abc import Iterator, Sequence

from ctxcert.facts import number_of, text_of
from ctxcert.messages import measured
from ctxcert.text.units import format_bytes, format_ms, format_tokens
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_MEASURED
from ctxcert.v1.hardware_pb2 import THROTTLE_HARDWARE_SLOWDOWN, THROTTLE_POWER_CAP, THROTTLE_THERMAL
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.physics import USUAL_ELEMENTS, decode_bound, kv_bytes, kv_element_bytes, weights_bytes

# Room for the driver's and the backend's different ways of counting.
_HELD_SHARE = 0.9
# Less is known about what a backend's own claim covers, or about a model whose tensors were not counted.
_LOOSE_SHARE = 0.5
# A runtime's context and compute buffers can take this much of a device that holds no weights at all.
_EMPTY_RUNTIME_BYTES = 2**30
# A desktop's compositor takes a few percent of any card that drives a screen.
_DISTURBING_SHARE = 0.10


def _least_held_bytes(cell: Cell, sample: Sample) -> tuple[float, str] | None:
    """The least that the devices hold if the model is where the cell says, and whose figure that is."""
    limits = []
    if claimed := measured(sample.placement, "accelerator_bytes"):
        limits.append((claimed * _LOOSE_SHARE, f"the backend claims {format_bytes(claimed)}"))
    weights = weights_bytes(cell)
    if weights and text_of(cell.facts, "offload") != "partial":
        # Engines leave embedding tables in host memory even when every layer is offloaded.
        unread = measured(cell.shape, "unread_bytes")
        least = weights * _LOOSE_SHARE if unread is None else (weights - unread) * _HELD_SHARE
        limits.append((least, f"the weights are {format_bytes(weights)}"))
    return max(limits, default=None)


def _found_on_cpu(cell: Cell) -> bool:
    """The readings are then of host memory, whatever device the operator has declared."""
    return any(text_of(device.facts, "device_kind") == "cpu" for device in cell.devices)


def driver_fallback(cell: Cell, sample: Sample) -> str | None:
    if text_of(cell.facts, "device_kind") == "gpu" and _found_on_cpu(cell):
        return (
            "The cell names a GPU, but the backend's processes use none and run on the processor; restart "
            "the backend and look in its log for the device that it chose."
        )
    limit = _least_held_bytes(cell, sample)
    if text_of(cell.facts, "device_kind") != "gpu" or limit is None:
        return None
    held = measured(sample.reading, "backend_memory_bytes")
    totals = [measured(state, "used_memory_bytes") for state in sample.reading.devices]
    if held is None and totals and None not in totals:
        held = sum(filter(None, totals))  # the backend cannot hold more than all processes together
    if held is None or held >= limit[0]:
        return None
    name = text_of(cell.facts, "accelerator_model") or "the GPU"
    return (
        f"The driver shows {format_bytes(held)} in use on {name}, but "
        f"{limit[1]}, so at least {format_bytes(limit[0])} should be. The model, or part of it, runs "
        "elsewhere; restart the backend and look in its log for the device that it chose."
    )


def driver_confirms(cell: Cell, sample: Sample) -> bool:
    """Needs the backend's own share of the memory, since a device's total may be anyone's."""
    held, limit = measured(sample.reading, "backend_memory_bytes"), _least_held_bytes(cell, sample)
    if text_of(cell.facts, "device_kind") != "gpu" or text_of(cell.facts, "offload") in ("partial", "none"):
        return False
    weights = weights_bytes(cell)
    if held is None or limit is None or not weights or _found_on_cpu(cell):
        return False
    cache = _allocated_cache_bytes(cell, sample)
    if cache is None:
        return False  # a large cache on the device could be taken for weights that are not
    empty = _EMPTY_RUNTIME_BYTES * (number_of(cell.facts, "accelerator_count") or 1)
    return held >= max(limit[0], weights - cell.shape.unread_bytes + cache, empty)


def _allocated_cache_bytes(cell: Cell, sample: Sample) -> float | None:
    """Backends allocate their whole window up front. llama-server's slots share one unless they were asked for."""
    window = sample.window_tokens or number_of(cell.facts, "window_tokens")
    settings = text_of(cell.facts, "backend_settings") or ""
    apart = re.search(r"-np |--parallel |_PARALLEL ", settings) and not re.search(r"-kvu|--kv-unified", settings)
    elements = kv_element_bytes(text_of(cell.facts, "kv_precision")) or USUAL_ELEMENTS
    one = kv_bytes(cell.shape, int(window), elements) if window else None
    return one and one * ((number_of(cell.facts, "slots") or 1) if apart else 1)


def disturbance(sample: Sample) -> str | None:
    for state in sample.reading.devices:
        if state.other_busy_share >= _DISTURBING_SHARE:
            return f"Other processes took {state.other_busy_share:.0%} of device {state.id} during the turn."
    return None


def device_fault(samples: Sequence[Sample]) -> str | None:
    for state in (state for sample in samples for state in sample.reading.devices):
        if state.lost:
            return f"The driver lost device {state.id}; check its power, its seating and the kernel's log."
        if state.uncorrectable_errors:
            return (
                f"Uncorrectable memory errors on device {state.id} rose by {state.uncorrectable_errors} "
                "in one turn, and none is allowed; run the vendor's diagnostics."
            )
        if THROTTLE_HARDWARE_SLOWDOWN in state.throttles:
            return f"Device {state.id} cut its clocks to protect itself; check its cooling and power supply."
    return None


def remarks(cell: Cell, samples: Sequence[Sample]) -> list[str]:
    return [*_slow_links(cell, samples), *_throttling(samples), *_faster_than_bound(cell, samples)]


def _slow_links(cell: Cell, samples: Sequence[Sample]) -> Iterator[str]:
    for device in cell.devices:
        name = text_of(device.facts, "id")
        generation, width = (number_of(device.facts, key) for key in ("pcie_generation", "pcie_width"))
        seen = [
            (state.pcie_generation, state.pcie_width)
            for sample in samples
            for state in sample.reading.devices
            if state.id == name and state.pcie_generation and state.pcie_width
        ]
        if not (seen and generation and width):
            continue
        best = max(seen)  # a link takes a moment to wake
        if best[0] < generation or best[1] < width:
            yield (
                f"Under load, device {name} ran at PCIe {best[0]}.0 x{best[1]} though it can do PCIe "
                f"{generation:.1f} x{width:.0f}; check its slot and riser."
            )


def _throttling(samples: Sequence[Sample]) -> Iterator[str]:
    watched = [sample.reading.devices for sample in samples if sample.reading.devices]
    for throttle, cause in ((THROTTLE_THERMAL, "heat"), (THROTTLE_POWER_CAP, "its power limit")):
        if count := sum(any(throttle in state.throttles for state in states) for states in watched):
            yield f"A device was slowed by {cause} in {count} of {len(watched)} turns."


def _faster_than_bound(cell: Cell, samples: Sequence[Sample]) -> Iterator[str]:
    """Judged on a tier's median, so that one burst of buffered output raises no alarm."""
    rate = cell.facts.get("memory_bandwidth_gb_s")
    if rate is None or rate.source == FACT_SOURCE_MEASURED:
        return
    for tier in sorted({sample.tier_tokens for sample in samples}):
        turns = sorted(
            (sample.decode_ms_per_token / bound.ms_per_token, sample.decode_ms_per_token, bound.ms_per_token)
            for sample in samples
            if sample.tier_tokens == tier
            and sample.decode_ms_per_token
            and (bound := decode_bound(cell, sample.prompt_tokens or tier))
        )
        if turns and turns[len(turns) // 2][0] < 1:
            _, took, allowed = turns[len(turns) // 2]
            yield (
                f"At {format_tokens(tier)} a token took {format_ms(took)}, faster than the bound of "
                f"{format_ms(allowed)} that the memory bandwidth allows. Speculative decoding or a model "
                "that fits in cache would explain it; otherwise the hardware or model facts are wrong."
            )
            return
