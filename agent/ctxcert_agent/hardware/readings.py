"""The state of a cell's devices during a turn.

Nearly everything is read before the turn and after it. Throttling and the link's speed can only be seen
under load, so on an accelerator one thread asks the driver for them twice a second.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Protocol, Self

import psutil

from ctxcert.facts import text_of
from ctxcert.v1.hardware_pb2 import Device, DeviceReading, DeviceState
from ctxcert_agent.hardware import processes
from ctxcert_agent.hardware.host import Host

# A reading is never worth a turn: whatever a driver or its binding throws leaves that reading absent.
_unreadable = contextlib.suppress(Exception)


class _Watch(Protocol):
    def begin(self) -> None: ...

    def poll(self) -> None: ...

    def end(self, backend: processes.Processes) -> tuple[DeviceState, int | None]:
        """The device's state, and the memory that the backend holds on it."""


class Monitor:
    def __init__(
        self, pids: Sequence[int], devices: Sequence[Device], *, host: Host | None = None, poll_s: float = 0.5
    ) -> None:
        self._pids, self._host, self._poll_s = pids, host or Host(), poll_s
        self._accelerators = [d for d in devices if text_of(d.facts, "device_kind") != "cpu"]
        # With no device known, the resident set must not pass for the memory held on a declared GPU.
        self._on_cpu = bool(devices) and not self._accelerators
        self._watches: list[_Watch] = []
        self._lost: list[str] = []
        self._last_seen: list[psutil.Process] = []  # finding them means reading every process of the host
        self._cpu_before: tuple[float, float, float] | None = None
        self._stack = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._in_turn = False
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        with _unreadable:
            self._watch_nvidia()
        with _unreadable:
            self._watch_drm()
        if self._watches:
            poller = threading.Thread(target=self._poll, name="device-monitor", daemon=True)
            with _unreadable:
                poller.start()
                self._stack.callback(poller.join, 5)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        with _unreadable:
            self._stack.close()

    def begin(self) -> None:
        with self._lock:
            for watch in self._watches:
                with _unreadable:
                    watch.begin()
            self._in_turn = True
        self._cpu_before = None
        if self._on_cpu:
            with _unreadable:
                self._cpu_before = self._cpu_seconds(self._last_seen or self._backend_processes())

    def end(self) -> DeviceReading:
        reading = DeviceReading(devices=[DeviceState(id=name, lost=True) for name in self._lost])
        with self._lock, _unreadable:
            self._in_turn = False
            if self._on_cpu:
                self._read_cpu(reading)
            elif self._watches:
                self._read_accelerators(reading)
        return reading

    def _ids(self, *drivers: str) -> dict[str, Device]:
        return {text_of(d.facts, "id") or "": d for d in self._accelerators if text_of(d.facts, "driver") in drivers}

    def _watch_nvidia(self) -> None:
        if wanted := self._ids("nvidia"):
            from ctxcert_agent.hardware import nvidia_watch, nvml

            self._stack.enter_context(nvml.session())
            units, failed = nvml.units()
            self._watches += [nvidia_watch.NvidiaWatch(unit) for unit in units if unit.id in wanted]
            if nvml.GPU_IS_LOST in failed.values():
                self._lost += sorted(wanted.keys() - {unit.id for unit in units})

    def _watch_drm(self) -> None:
        for address, device in self._ids("amdgpu", "xe", "i915").items():
            from ctxcert_agent.hardware.drm_watch import DrmWatch

            unified = text_of(device.facts, "interconnect") == "integrated"
            self._watches.append(DrmWatch(self._host, address, unified=unified))

    def _poll(self) -> None:
        while not self._closed.wait(self._poll_s):
            with self._lock:
                for watch in self._watches if self._in_turn else ():
                    with _unreadable:
                        watch.poll()

    def _read_accelerators(self, reading: DeviceReading) -> None:
        for watch in self._watches:
            with _unreadable:
                watch.poll()  # first, while the device is still at speed; a short turn has no other
        backend = processes.inspect(self._host, self._pids)
        sizes = []
        for watch in self._watches:
            with _unreadable:
                state, held = watch.end(backend)
                reading.devices.append(state)
                sizes += [] if held is None else [held]
        # A figure for some of the devices would read as a fallback.
        if len(sizes) == len(self._accelerators):
            reading.backend_memory_bytes = sum(sizes)
        if len(reading.devices) < len(self._accelerators):
            seen = {state.id for state in reading.devices}
            names = (text_of(device.facts, "id") or "" for device in self._accelerators)
            reading.devices.extend(DeviceState(id=name) for name in names if name not in seen)

    def _backend_processes(self) -> list[psutil.Process]:
        found = []
        for pid in processes.with_descendants(self._pids):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def _read_cpu(self, reading: DeviceReading) -> None:
        backend = self._last_seen = self._backend_processes()
        if resident := sum(process.memory_info().rss for process in backend):
            reading.backend_memory_bytes = resident
        if self._cpu_before and backend:
            after = self._cpu_seconds(backend)
            wall, busy, own = (now - then for now, then in zip(after, self._cpu_before, strict=True))
            reading.other_cpu_share = min(1.0, max(0.0, (busy - own) / wall / (psutil.cpu_count() or 1)))

    @staticmethod
    def _cpu_seconds(backend: list[psutil.Process]) -> tuple[float, float, float]:
        """The clock, the host's busy time and the backend's."""
        times = psutil.cpu_times()
        busy = times.user + times.system + getattr(times, "nice", 0)
        return time.monotonic(), busy, sum(sum(process.cpu_times()[:2]) for process in backend)
