"""The facts of Apple silicon."""

import contextlib
import json
from collections.abc import Sequence

from ctxcert.facts import known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware import pci
from ctxcert_agent.hardware.catalogue import Catalogue
from ctxcert_agent.hardware.host import HostView, run_once
from ctxcert_agent.hardware.processes import BackendProcesses
from ctxcert_agent.hardware.survey import Accelerator, Survey


def parse_displays(text: str) -> tuple[str | None, int | None]:
    """Return the chip's name and its number of GPU cores. `_name` is not used: it may be a key like kHW_AppleM1Item."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        for entry in json.loads(text)["SPDisplaysDataType"]:
            if entry.get("sppci_model", "").startswith("Apple "):
                cores_text = str(entry.get("sppci_cores"))
                cores = int(cores_text) if cores_text.isdecimal() else None
                return entry["sppci_model"], cores
    return None, None


def survey(host: HostView, on_bus: Sequence[pci.Function], backend: BackendProcesses, catalogue: Catalogue) -> Survey:
    """Return the Mac's GPU. `on_bus` is empty, since that GPU is on no PCI bus."""
    name, cores = parse_displays(run_once(host, "system_profiler", "SPDisplaysDataType", "-json") or "")
    name = name or _sysctl(host, "machdep.cpu.brand_string")
    if not name.startswith("Apple "):
        return Survey(problems=["The GPU of a Mac without Apple silicon is unreadable."], incomplete=True)
    size = _sysctl(host, "hw.memsize")
    version = _sysctl(host, "kern.osproductversion")
    facts = known(
        FACT_SOURCE_DRIVER,
        id="apple",
        device_kind="gpu",
        driver="metal",
        accelerator_model=name,
        gpu_cores=cores,
        memory_bytes=int(size) if size.isdecimal() else None,
        driver_version=f"macOS {version}" if version else None,
    )
    facts = catalogue.complete(facts | known(FACT_SOURCE_DERIVED, interconnect="integrated"))
    if cores:  # chips of one name differ in cores, and so in speed
        facts |= known(FACT_SOURCE_DRIVER, accelerator_model=f"{name} ({cores}-core GPU)")
    accelerator = Accelerator(facts)
    if any(_has_opened_gpu(host, pid) for pid in backend.pids):
        accelerator.used = True
    return Survey([accelerator])


def _sysctl(host: HostView, name: str) -> str:
    return (run_once(host, "sysctl", "-n", name) or "").strip()


def _has_opened_gpu(host: HostView, pid: int) -> bool:
    """Return whether the process maps the GPU's driver bundle. macOS has no list of a GPU's clients."""
    open_files = host.run("lsof", "-nP", "-Fn", "-p", str(pid)) or ""
    return "AGXMetal" in open_files
