"""The facts of NVIDIA GPUs, MIG instances and vGPUs."""

import re
from collections.abc import Sequence
from typing import Any

from ctxcert.facts import Facts, known, number_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware import cpu, nvml, pci
from ctxcert_agent.hardware.catalogue import Catalogue
from ctxcert_agent.hardware.host import Host
from ctxcert_agent.hardware.nvml import Unit, ask
from ctxcert_agent.hardware.processes import Processes
from ctxcert_agent.hardware.survey import Accelerator, Survey

_MEMORY_CLOCK, _VGPU_GUEST, _NVLINK_TO_SWITCH, _MAX_NVLINKS = 2, 2, 2, 36
_ACCESS_ADVICE = (
    "Check access to /dev/nvidia*: under systemd the unit's DevicePolicy, DeviceAllow and PrivateDevices, "
    "in a container its GPU options."
)


def survey(host: Host, on_bus: Sequence[pci.Function], backend: Processes, catalogue: Catalogue) -> Survey:
    try:
        with nvml.session():
            return _survey(host, on_bus, backend, catalogue)
    except nvml.Unavailable as error:
        if error.no_driver and not on_bus and not (host.root / "proc/driver/nvidia").exists():
            return Survey()
        advice = _ACCESS_ADVICE
        if error.mismatch:
            advice = "The driver was upgraded while the old one is still loaded; reboot the host."
        elif error.no_driver:
            advice = "Install or load NVIDIA's driver; in a container, pass the GPU in."
        return Survey(
            problems=[f"This host's NVIDIA hardware is unreadable ({error}). {advice}"],
            incomplete=not backend.nodes_complete or bool(backend.opened("/dev/nv")),
            broken=True,
        )


def _survey(host: Host, on_bus: Sequence[pci.Function], backend: Processes, catalogue: Catalogue) -> Survey:
    units, failed = nvml.units()
    found = Survey([Accelerator(_describe(host, u, catalogue), *nvml.backend_share(u, backend)) for u in units])
    if any(accelerator.used for accelerator in found.accelerators):
        for unit, accelerator in zip(units, found.accelerators, strict=True):
            if accelerator.used is None and nvml.clients(unit) is not None:
                accelerator.used = False  # the match elsewhere shows that the pids are comparable
    lost = [index for index, error in failed.items() if error == nvml.GPU_IS_LOST]
    found.problems += [f"The driver has lost NVIDIA GPU {index}; see the kernel's log." for index in lost]
    readable = len({unit.id.partition("/")[0] for unit in units})
    total = max(len(on_bus), readable + len(failed))
    hidden = total - readable - len(lost)
    if hidden:
        found.problems.append(f"No access to {hidden} of this host's {total} NVIDIA GPUs. {_ACCESS_ADVICE}")
        opened = {node for node in backend.opened("/dev/nvidia") if node[-1].isdigit() and "cap" not in node}
        found.incomplete = not backend.nodes_complete or len(opened) > readable
    found.broken = bool(lost) or (bool(hidden) and not units)
    return found


def _describe(host: Host, unit: Unit, catalogue: Catalogue) -> Facts:
    facts = _describe_gpu(host, unit, catalogue)
    if unit.is_mig:
        if "memory_bytes" not in facts:  # the parent's size needs privileges once MIG is on
            facts |= catalogue.only_size(facts)
        return _describe_instance(unit, catalogue.complete(facts))
    return catalogue.complete(facts)


def _describe_gpu(host: Host, unit: Unit, catalogue: Catalogue) -> Facts:
    gpu = unit.gpu
    memory, memory_error = nvml.attempt("DeviceGetMemoryInfo", gpu)
    cuda = ask("SystemGetCudaDriverVersion")
    facts = known(
        FACT_SOURCE_DRIVER,
        id=unit.id,
        device_kind="gpu",
        driver="nvidia",
        accelerator_model=ask("DeviceGetName", gpu),
        memory_bytes=memory and memory.total,
        driver_version=ask("SystemGetDriverVersion"),
        runtime_version=cuda and f"CUDA {cuda // 1000}.{cuda % 1000 // 10}",
    )
    if catalogue.is_unified(facts):
        # An integrated part's clock is in other units, and its PCIe figures are made up.
        shared = cpu.system_memory_bytes(host) if memory_error == nvml.NOT_SUPPORTED else None
        return facts | known(FACT_SOURCE_DERIVED, memory_bytes=shared, interconnect="integrated")
    if ask("DeviceGetVirtualizationMode", gpu) == _VGPU_GUEST:
        return facts | known(FACT_SOURCE_DRIVER, virtual="vGPU", interconnect="vGPU")
    clock_mhz, bits = ask("DeviceGetMaxClockInfo", gpu, _MEMORY_CLOCK), ask("DeviceGetMemoryBusWidth", gpu)
    facts |= known(FACT_SOURCE_DRIVER, memory_clock_mhz=clock_mhz, memory_bus_bits=bits)
    if memory_error == nvml.NOT_SUPPORTED and not catalogue.variants(facts):
        return facts  # perhaps an integrated part that the catalogue lacks, so its figures cannot be used
    if clock_mhz and bits:  # two transfers a clock, for every kind of GDDR and HBM as NVML counts it
        facts |= known(FACT_SOURCE_DERIVED, memory_bandwidth_gb_s=round(clock_mhz * bits * 2 / 8000, 1))
    link = ask("DeviceGetMaxPcieLinkGeneration", gpu), ask("DeviceGetMaxPcieLinkWidth", gpu)
    path = pci.device_path(host, unit.address) if unit.address else None
    facts |= pci.link_facts(path, link, _fabrics(gpu))
    if "pcie_generation" in facts:  # the card's own limit, where the one above is card and host together
        facts |= known(FACT_SOURCE_DRIVER, pcie_generation=ask("DeviceGetGpuMaxPcieLinkGeneration", gpu))
    return facts


def _fabrics(gpu: Any) -> list[str]:
    fabrics = []
    if getattr(ask("DeviceGetC2cModeInfoV", gpu), "isC2cEnabled", False):
        fabrics.append("NVLink-C2C")
    if live := [link for link in range(_MAX_NVLINKS) if ask("DeviceGetNvLinkState", gpu, link)]:
        peers = {ask("DeviceGetNvLinkRemoteDeviceType", gpu, link) for link in live}
        fabrics.append(f"{'NVSwitch' if _NVLINK_TO_SWITCH in peers else 'NVLink'} ({len(live)} links)")
    return fabrics


def _describe_instance(unit: Unit, parent: Facts) -> Facts:
    """An instance has whole eighths of its parent's memory, and as many eighths of the bandwidth."""
    divided = ("accelerator_model", "memory_bytes", "memory_bandwidth_gb_s", "memory_bus_bits")
    facts = {name: fact for name, fact in parent.items() if name not in divided}
    size = getattr(ask("DeviceGetMemoryInfo", unit.handle), "total", None)
    name = ask("DeviceGetName", unit.handle)
    gpu_instance = ask("DeviceGetGpuInstanceId", unit.handle)
    facts |= known(
        FACT_SOURCE_DRIVER,
        accelerator_model=name and (name if "MIG" in name else f"{name} MIG"),
        memory_bytes=size,
        virtual="MIG",
        # Compute instances of one GPU instance share its memory.
        memory_pool=None if gpu_instance is None else re.sub(r"mig\d+$", f"gi{gpu_instance}", unit.id),
    )
    whole_size, whole_rate = number_of(parent, "memory_bytes"), number_of(parent, "memory_bandwidth_gb_s")
    if size and whole_size and whole_rate:
        eighths = max(1, round(8 * size / whole_size))
        facts |= known(FACT_SOURCE_DERIVED, memory_bandwidth_gb_s=round(whole_rate * eighths / 8, 1))
    return facts
