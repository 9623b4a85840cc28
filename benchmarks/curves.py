"""Speed against context depth on six machines, from published llama-bench figures.

The time for one token is taken to grow in a straight line with its depth, and the line through two published points
is carried on to 128k. The first five rows are from XiongjieDai/GPU-Benchmarks-on-LLM-Inference (May 2024), and the
last from benches/dgx-spark in ggml-org/llama.cpp (February 2026).
"""

from dataclasses import dataclass

from ctxcert.v1.hardware_pb2 import CacheLayers, ModelShape

GIB = 2**30


@dataclass(frozen=True)
class Line:
    at_start_ms: float
    growth_ms: float  # for each token of depth

    @classmethod
    def through(cls, tokens_per_s_by_depth: dict[int, float]) -> "Line":
        (near, near_ms), (far, far_ms) = ((depth, 1000 / rate) for depth, rate in tokens_per_s_by_depth.items())
        growth_ms = (far_ms - near_ms) / (far - near)
        return cls(near_ms - growth_ms * near, growth_ms)

    def ms(self, start: int, end: int) -> float:
        return (end - start) * (self.at_start_ms + self.growth_ms * (start + end) / 2)


@dataclass(frozen=True)
class Machine:
    name: str
    memory_bytes: int
    bandwidth_gb_s: int
    shape: ModelShape
    prefill: Line
    decode: Line


def _shape(weights_gib: float, layers: int, kv_elements: int) -> ModelShape:
    cache = CacheLayers(count=layers, key_elements=kv_elements, value_elements=kv_elements)
    return ModelShape(weights_bytes=weights_gib * GIB, cache_layers=[cache], known_architecture=True)


def _from_start(at_1k: float, at_8k: float) -> Line:
    """From mean rates over the first 1k and 8k tokens, which are those at half that depth."""
    return Line.through({512: at_1k, 4096: at_8k})


_8B_Q4, _8B_F16, _70B_Q4 = _shape(4.58, 32, 1024), _shape(14.96, 32, 1024), _shape(39.59, 80, 1024)
MACHINES = [
    Machine("RTX 4090, 8B Q4", 24 * GIB, 1008, _8B_Q4, _from_start(6898.71, 4039.68), _from_start(127.74, 110.66)),
    Machine("RTX 4090, 8B F16", 24 * GIB, 1008, _8B_F16, _from_start(9056.26, 4744.18), _from_start(54.34, 50.88)),
    Machine("H100, 8B F16", 80 * GIB, 2039, _8B_F16, _from_start(10342.63, 6191.45), _from_start(67.79, 63.55)),
    Machine("H100, 70B Q4", 80 * GIB, 2039, _70B_Q4, _from_start(984.06, 741.52), _from_start(25.01, 22.39)),
    Machine("M2 Ultra, 8B Q4", 144 * GIB, 800, _8B_Q4, _from_start(1023.89, 913.55), _from_start(76.28, 54.13)),
    Machine(
        "GB10, 7B Q8",
        120 * GIB,
        273,
        _shape(7.54, 28, 512),
        Line.through({1024: 2250.28, 33792: 1471.23}),
        Line.through({16: 29.43, 32784: 22.51}),
    ),
]
