"""One AMD or Intel device during a turn."""

import time
from collections.abc import Collection

from ctxcert.v1.hardware_pb2 import DeviceState
from ctxcert_agent.hardware import drm_clients, pci, processes
from ctxcert_agent.hardware.host import Host, read, read_int
from ctxcert_agent.hardware.processes import Processes

_BUSY_PERCENT = 20


class DrmWatch:
    def __init__(self, host: Host, address: str, *, unified: bool) -> None:
        self._host, self._address, self._unified = host, address, unified
        self._path = pci.device_path(host, address)
        self.begin()

    def begin(self) -> None:
        self._state = DeviceState(id=self._address)
        self._errors_before = self._errors()
        self._ns_before = self._engine_ns(but=())
        self._began_ns = time.monotonic_ns()

    def poll(self) -> None:
        """Only amdgpu has these files."""
        if self._unified or (read_int(self._path / "gpu_busy_percent") or 0) < _BUSY_PERCENT:
            return
        state = self._state
        for generation, width in pci.parse_amd_levels(read(self._path / "pp_dpm_pcie") or "", active=True):
            state.pcie_generation = max(state.pcie_generation, generation)
            state.pcie_width = max(state.pcie_width, width)

    def end(self, backend: Processes) -> tuple[DeviceState, int | None]:
        state, elapsed_ns = self._state, max(1, time.monotonic_ns() - self._began_ns)
        state.lost = not self._path.exists()
        if not self._unified and (used := read_int(self._path / "mem_info_vram_used")) is not None:
            state.used_memory_bytes = used
        errors = self._errors()
        if errors is not None and self._errors_before is not None:
            state.uncorrectable_errors = max(0, errors - self._errors_before)
        held = drm_clients.held_bytes(self._host, self._address, backend, unified=self._unified)
        if held and (others := self._engine_ns(but=backend.pids)):
            busy_ns = sum(max(0, ns - self._ns_before.get(client, 0)) for client, ns in others.items())
            state.other_busy_share = min(1.0, busy_ns / elapsed_ns)
        return state, held

    def _errors(self) -> int | None:
        words = (read(self._path / "ras/umc_err_count") or "").split()  # "ue: 0", then "ce: 0"
        return int(words[1]) if len(words) > 1 and words[0] == "ue:" and words[1].isdecimal() else None

    def _engine_ns(self, but: Collection[int]) -> dict[str, int]:
        """Of the processes that this user may look into."""
        nodes = {}
        for process in self._host.root.glob("proc/[0-9]*"):
            if int(process.name) not in but:
                nodes.update(processes.device_nodes(self._host, int(process.name)) or {})
        return drm_clients.engine_ns(drm_clients.read_clients(nodes), self._address)
