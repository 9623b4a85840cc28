"""What memory size and memory bandwidth allow, before anything is run.

Both estimates err on the hopeful side. A tier that they wrongly allow is caught by its run, whereas a tier
that they wrongly rule out is never tried.
"""

import re
from dataclasses import dataclass

from ctxcert.facts import number_of, text_of
from ctxcert.messages import measured
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_MEASURED
from ctxcert.v1.hardware_pb2 import ModelShape

# fmt: off
KV_ELEMENT_BYTES = {
    "f32": 4.0, "f16": 2.0, "bf16": 2.0, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32,
    "q4_0": 18 / 32, "iq4_nl": 18 / 32, "fp8": 1.0, "fp8_e4m3": 1.0, "fp8_e5m2": 1.0, "u8": 1.0, "u4": 0.5,
    "fp16": 2.0, "float16": 2.0, "bfloat16": 2.0,
}
# fmt: on
USUAL_ELEMENTS = (2.0, 2.0)
_SMALLEST_ELEMENTS = (0.5, 0.5)

# llama.cpp's options that keep the cache or some tensors in host memory, as flags or as variables.
_KEPT_ON_HOST = re.compile(r"kv.offload|cpu.moe|override.tensor|-(nkvo|n?cmoe|ot)\b", re.IGNORECASE)
# A low figure for the runtime's context and compute buffers, on each device.
_OVERHEAD_BYTES = {"gpu": 256 * 2**20, "cpu": 64 * 2**20}


@dataclass(frozen=True)
class MemoryNeed:
    weights_bytes: float
    kv_bytes: float  # 0 when it is unknown and the weights alone do not fit
    overhead_bytes: float
    available_bytes: float
    resolved: bool  # weights and KV cache are the backend's own figures

    @property
    def required_bytes(self) -> float:
        return self.weights_bytes + self.kv_bytes + self.overhead_bytes

    @property
    def fits(self) -> bool:
        return self.required_bytes <= self.available_bytes


@dataclass(frozen=True)
class DecodeBound:
    bytes_per_token: float
    bandwidth_gb_s: float
    binding: bool  # only then may it fail a tier

    @property
    def ms_per_token(self) -> float:
        return self.bytes_per_token / self.bandwidth_gb_s / 1e6


def kv_element_bytes(precision: str | None) -> tuple[float, float] | None:
    """The size of a number in the keys and in the values, from a fact such as `f16` or `q8_0/q4_0`."""
    words = [word for word in re.findall(r"\w+", (precision or "").lower()) if word not in ("k", "v")]
    if not 1 <= len(words) <= 2 or any(word not in KV_ELEMENT_BYTES for word in words):
        return None
    return KV_ELEMENT_BYTES[words[0]], KV_ELEMENT_BYTES[words[-1]]


def kv_bytes(shape: ModelShape, tokens: int, elements: tuple[float, float] = USUAL_ELEMENTS) -> float | None:
    """The KV cache and recurrent state of one sequence of this length."""
    if not shape.cache_layers and not shape.state_bytes:
        return None
    return shape.state_bytes + sum(
        layers.count
        * min(tokens, layers.window_tokens or tokens)
        * (layers.key_elements * elements[0] + layers.value_elements * elements[1])
        for layers in shape.cache_layers
    )


def weights_bytes(cell: Cell) -> float | None:
    return measured(cell.capacity, "weights_bytes") or measured(cell.shape, "weights_bytes") or None


def memory_need(cell: Cell, tier_tokens: int) -> MemoryNeed | None:
    """None when the figures allow no answer either way."""
    kind = text_of(cell.facts, "device_kind")
    weights, available = weights_bytes(cell), _available_bytes(cell)
    if kind == "appliance" or not weights or not available:
        return None
    overhead = measured(cell.capacity, "overhead_bytes")
    if overhead is None:
        overhead = _OVERHEAD_BYTES.get(kind or "", 0) * _count(cell)
    if per_token := measured(cell.capacity, "kv_bytes_per_token"):
        resolved = bool(measured(cell.capacity, "weights_bytes"))
        return MemoryNeed(weights, per_token * tier_tokens, overhead, available, resolved)
    elements = kv_element_bytes(text_of(cell.facts, "kv_precision"))
    cache = kv_bytes(cell.shape, tier_tokens, elements or USUAL_ELEMENTS)
    need = MemoryNeed(weights, cache or 0, overhead, available, resolved=False)
    if weights > available:
        return need
    # A guess at the cache's layout or precision may show room, but may not rule a tier out.
    is_guess = not (cell.shape.known_architecture and elements)
    return None if cache is None or (is_guess and not need.fits) else need


def decode_bound(cell: Cell, tier_tokens: int) -> DecodeBound | None:
    """The time to stream, once, the weights and the cache that a token needs at the end of the tier."""
    shape = cell.shape
    weights, bandwidth = measured(shape, "weights_bytes") or weights_bytes(cell), _bandwidth_gb_s(cell)
    if text_of(cell.facts, "device_kind") == "appliance" or not weights or not bandwidth:
        return None
    streamed = weights - shape.unread_bytes
    if shape.HasField("expert_share"):
        streamed -= (measured(shape, "expert_bytes") or streamed) * (1 - shape.expert_share)
    elements = kv_element_bytes(text_of(cell.facts, "kv_precision")) or _SMALLEST_ELEMENTS
    cache = kv_bytes(shape, tier_tokens, elements)
    binding = (
        cell.facts["memory_bandwidth_gb_s"].source != FACT_SOURCE_MEASURED
        and shape.known_architecture
        and shape.HasField("unread_bytes")  # set only when the tensors themselves were counted
        and text_of(cell.facts, "speculative") == "off"
    )
    return DecodeBound(streamed + (cache or 0), bandwidth, binding) if streamed > 0 else None


def _count(cell: Cell) -> int:
    return int(number_of(cell.facts, "accelerator_count") or 1)


def _per_device(cell: Cell, name: str) -> list[float]:
    """Unequal devices each count for themselves, unless the cell's figure is not theirs but declared."""
    figure = number_of(cell.facts, name)
    if not figure:
        return []
    own = [number_of(device.facts, name) or figure for device in cell.devices]
    return own if len(own) == _count(cell) and min(own) == figure else [figure] * _count(cell)


def _available_bytes(cell: Cell) -> float | None:
    partly_on_host = text_of(cell.facts, "offload") in ("partial", "none") or _KEPT_ON_HOST.search(
        text_of(cell.facts, "backend_settings") or ""
    )
    if text_of(cell.facts, "device_kind") == "gpu" and partly_on_host:
        return None
    return measured(cell.capacity, "usable_bytes") or sum(_per_device(cell, "memory_bytes")) or None


def _bandwidth_gb_s(cell: Cell) -> float | None:
    """Layers on several devices take turns, and add no bandwidth. Split tensors are read side by side."""
    rates = _per_device(cell, "memory_bandwidth_gb_s")
    if not rates:
        return None
    backend, settings = text_of(cell.facts, "backend"), text_of(cell.facts, "backend_settings")
    splits_layers = backend in (None, "ollama") or (
        backend == "llama-server" and settings is not None and not re.search(r"[= ](row|tensor)\b", settings)
    )
    return max(rates) if splits_layers else sum(rates)
