"""NVIDIA's management library, one guarded call at a time."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

from ctxcert_agent.hardware.processes import Processes

NOT_SUPPORTED: int = pynvml.NVML_ERROR_NOT_SUPPORTED
NOT_FOUND: int = pynvml.NVML_ERROR_NOT_FOUND
GPU_IS_LOST: int = pynvml.NVML_ERROR_GPU_IS_LOST


class Unavailable(Exception):
    def __init__(self, error: Any) -> None:
        super().__init__(str(error))
        self.no_driver = error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        )
        self.mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH


@contextlib.contextmanager
def session() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Unavailable(error) from None
    try:
        yield
    finally:
        ask("Shutdown")


def attempt(name: str, *arguments: object) -> tuple[Any, int | None]:
    """Call `nvml<name>`. Gives its answer, or else None and the error's code."""
    try:
        return getattr(pynvml, "nvml" + name)(*arguments), None
    except pynvml.NVMLError as error:
        return None, error.value
    except (AttributeError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        # The binding lacks the call, or the driver does (which is no NVMLError), or WSL garbled a name.
        return None, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND


def ask(name: str, *arguments: object) -> Any:
    return attempt(name, *arguments)[0]


@dataclass(frozen=True)
class Unit:
    """What a process can run on: a whole GPU, or one MIG instance of it."""

    id: str
    handle: Any
    gpu: Any
    address: str | None
    is_mig: bool = False


def units() -> tuple[list[Unit], dict[int, int]]:
    """The units, and the error code for each GPU that gave no handle, by its index."""
    found, failed = [], {}
    for index in range(ask("DeviceGetCount") or 0):
        gpu, error = attempt("DeviceGetHandleByIndex", index)
        if error:
            failed[index] = error
            continue
        address = _address(gpu)
        name = address or f"nvidia{index}"
        mig_on = (ask("DeviceGetMigMode", gpu) or [0])[0]
        slots = range(ask("DeviceGetMaxMigDeviceCount", gpu) or 0) if mig_on else ()
        instances = [
            Unit(f"{name}/mig{slot}", handle, gpu, address, is_mig=True)
            for slot in slots
            if (handle := ask("DeviceGetMigDeviceHandleByIndex", gpu, slot))
        ]
        found += instances or [Unit(name, gpu, gpu, address)]
    return found, failed


def _address(gpu: Any) -> str | None:
    """As sysfs spells it. NVML pads the domain to eight digits and writes capitals."""
    bus_id = getattr(ask("DeviceGetPciInfo", gpu), "busId", "")
    match = re.fullmatch(r"([0-9a-f]+)(:..:..\.\d)", bus_id.lower())
    return f"{int(match[1], 16):04x}{match[2]}" if match else None


def clients(unit: Unit) -> dict[int, int | None] | None:
    """The memory that each process holds (Windows does not tell). None when the list cannot be read."""
    compute = ask("DeviceGetComputeRunningProcesses", unit.handle)
    if compute is None:
        return None
    # Vulkan programs are listed as graphics, and a program of both kinds in both lists.
    others = [ask(f"DeviceGet{kind}RunningProcesses", unit.handle) or [] for kind in ("Graphics", "MPSCompute")]
    return {client.pid: client.usedGpuMemory for group in (*others, compute) for client in group}


def backend_share(unit: Unit, backend: Processes) -> tuple[bool | None, int | None]:
    """Whether the backend is on the unit and how much it holds there, as far as either can be told."""
    listed = clients(unit)
    has_node = bool(backend.opened("/dev/nv") or backend.opened("/dev/dxg"))
    # Inside a container the driver may list the host's pids, which match ours only by chance.
    if listed and (backend.host_pids or has_node):
        held = [listed[pid] for pid in backend.pids & listed.keys()]
        if held:
            return True, None if None in held else sum(filter(None, held))
    if backend.nodes_complete and not has_node:
        return False, 0
    return (False, 0) if listed is not None and backend.host_pids and backend.alive else (None, None)
