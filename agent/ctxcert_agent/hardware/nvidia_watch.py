"""One NVIDIA device during a turn."""

import time
from collections import defaultdict

from ctxcert.v1 import hardware_pb2
from ctxcert.v1.hardware_pb2 import DeviceState
from ctxcert_agent.hardware import nvml
from ctxcert_agent.hardware.nvml import ask
from ctxcert_agent.hardware.processes import Processes

_THERMAL, _SLOWDOWN = hardware_pb2.THROTTLE_THERMAL, hardware_pb2.THROTTLE_HARDWARE_SLOWDOWN
_REASONS = {0x4: hardware_pb2.THROTTLE_POWER_CAP, 0x20: _THERMAL, 0x40: _SLOWDOWN, 0x80: _SLOWDOWN}
# This bit alone may also be set for a moment while the clocks change, so it has to be seen twice running.
_ANY_SLOWDOWN = 0x8
_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_BUSY_PERCENT = 20


class NvidiaWatch:
    def __init__(self, unit: nvml.Unit) -> None:
        self._unit = unit
        self.begin()

    def begin(self) -> None:
        self._state = DeviceState(id=self._unit.id)
        self._errors_before = self._errors()
        self._began_us = int(time.time() * 1e6)
        self._last_reasons = 0

    def poll(self) -> None:
        gpu, state = self._unit.gpu, self._state
        reasons, error = nvml.attempt("DeviceGetCurrentClocksEventReasons", gpu)
        state.lost |= error == nvml.GPU_IS_LOST
        if reasons is None:  # the call's name before driver 535
            reasons = ask("DeviceGetCurrentClocksThrottleReasons", gpu) or 0
        seen = {throttle for bit, throttle in _REASONS.items() if reasons & bit}
        if reasons & self._last_reasons & _ANY_SLOWDOWN:
            seen.add(_SLOWDOWN)
        self._last_reasons = reasons
        state.throttles[:] = sorted(seen.union(state.throttles))
        if getattr(ask("DeviceGetUtilizationRates", gpu), "gpu", 0) >= _BUSY_PERCENT:
            if generation := ask("DeviceGetCurrPcieLinkGeneration", gpu):
                state.pcie_generation = max(state.pcie_generation, generation)
            if width := ask("DeviceGetCurrPcieLinkWidth", gpu):
                state.pcie_width = max(state.pcie_width, width)

    def end(self, backend: Processes) -> tuple[DeviceState, int | None]:
        state = self._state
        memory, error = nvml.attempt("DeviceGetMemoryInfo", self._unit.handle)
        state.lost |= error == nvml.GPU_IS_LOST
        if memory:
            state.used_memory_bytes = memory.used
        errors = self._errors()
        if errors is not None and self._errors_before is not None:
            state.uncorrectable_errors = max(0, errors - self._errors_before)
        listed, held = nvml.backend_share(self._unit, backend)
        # Unless the driver knows the backend by our pids, its own work would pass for someone else's.
        if listed and (share := self._others_share(backend)) is not None:
            state.other_busy_share = share
        return state, held

    def _errors(self) -> int | None:
        count: int | None = ask("DeviceGetTotalEccErrors", self._unit.gpu, _UNCORRECTED, _SINCE_DRIVER_LOAD)
        return count

    def _others_share(self, backend: Processes) -> float | None:
        """The driver keeps these samples by itself, so nothing needs asking while the turn runs."""
        samples, error = nvml.attempt("DeviceGetProcessUtilization", self._unit.handle, self._began_us)
        if samples is None:
            return 0 if error == nvml.NOT_FOUND else None
        percents = defaultdict(list)
        for sample in samples:
            if sample.pid and sample.pid not in backend.pids and sample.timeStamp >= self._began_us:
                percents[sample.pid].append(sample.smUtil)
        return min(1.0, sum(sum(values) / len(values) for values in percents.values()) / 100)
