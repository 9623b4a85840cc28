"""The processor and main memory, as far as a given process may use them."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from ctxcert.facts import Facts, known, number_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER, FACT_SOURCE_MEASURED
from ctxcert_agent.hardware import bandwidth, dmi
from ctxcert_agent.hardware.host import Host, read, read_int

_MEMORY_STEP = 64 * 2**20


def describe(host: Host, pids: Sequence[int], cache_dir: Path | None) -> Facts:
    pid = min(pids, default=None)
    name, cores = _name(host), usable_cores(host, pid)
    facts = known(
        FACT_SOURCE_DRIVER,
        id="cpu",
        device_kind="cpu",
        accelerator_model=name and f"{name} ({cores} {'thread' if cores == 1 else 'threads'})",
        memory_bytes=memory_bytes(host, pid),
        driver_version=f"{host.system} {host.release}",
    )
    facts |= known(FACT_SOURCE_DERIVED, interconnect="host memory") | dmi.read_modules(host)
    threads = min(usable_cores(host, None), 32)
    boot = read(host.root / "proc/sys/kernel/random/boot_id") or round(psutil.boot_time(), -2)
    spare = min(psutil.virtual_memory().available, memory_bytes(host, None))
    measured = bandwidth.cached_gb_s(f"{name}, {threads}, {boot}", threads, spare, cache_dir)
    # A rating that the measurement beats has miscounted the channels, and must not rule out a tier.
    if measured and measured > (number_of(facts, "memory_bandwidth_gb_s") or 0):
        facts.pop("memory_bus_bits", None)
        facts |= known(FACT_SOURCE_MEASURED, memory_bandwidth_gb_s=measured)
    return facts


def system_memory_bytes(host: Host) -> int:
    """Rounded down, because the kernel's total moves by a few pages from one boot to the next."""
    match = re.search(r"MemTotal:\s*(\d+) kB", read(host.root / "proc/meminfo") or "")
    total = int(match[1]) * 1024 if match else psutil.virtual_memory().total
    return total - total % _MEMORY_STEP


def memory_bytes(host: Host, pid: int | None) -> int:
    limits = [
        read_int(folder / name)
        for folder in _cgroups(host, pid, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([system_memory_bytes(host), *filter(None, limits)])


def usable_cores(host: Host, pid: int | None) -> int:
    """By cgroup, not by affinity: engines pin their threads while they work, and the count must not move."""
    counts = [psutil.cpu_count() or 1]
    if online := read(host.root / "sys/devices/system/cpu/online"):
        counts = [_count_list(online)]
    for folder in _cgroups(host, pid, "cpuset"):
        if listed := read(folder / "cpuset.cpus.effective") or read(folder / "cpuset.effective_cpus"):
            counts.append(_count_list(listed))
    for folder in _cgroups(host, pid, "cpu"):
        version_1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", read(folder / "cpu.max") or version_1):
            counts.append(math.ceil(int(quota[1]) / int(quota[2])))
    return max(1, min(counts))


def _count_list(text: str) -> int:
    """The size of a list such as `0-3,8`."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", text))


def _cgroups(host: Host, pid: int | None, controller: str) -> Iterator[Path]:
    """The process's group and those above it, in both versions of the hierarchy."""
    text = (pid and read(host.root / f"proc/{pid}/cgroup")) or read(host.root / "proc/self/cgroup") or ""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", text, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            for path in (Path(group), *Path(group).parents):
                yield host.root / "sys/fs/cgroup" / controllers / path


def _name(host: Host) -> str | None:
    """py-cpuinfo takes a second, so it is asked only where the kernel gives no name, as on Arm."""
    match = re.search(r"^model name\s*:(.+)", read(host.root / "proc/cpuinfo") or "", re.MULTILINE)
    if match:
        name = match[1]
    elif host.system == "Darwin":
        name = host.run("sysctl", "-n", "machdep.cpu.brand_string") or _name_from_cpuinfo()
    else:
        name = _name_from_cpuinfo()
    return " ".join(name.split()) or None


@functools.cache
def _name_from_cpuinfo() -> str:
    with contextlib.suppress(Exception):  # it raises a bare Exception on a processor that it does not know
        import cpuinfo

        info = cpuinfo.get_cpu_info()
        return str(info.get("brand_raw") or info.get("arch_string_raw") or "")
    return ""
