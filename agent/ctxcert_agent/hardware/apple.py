"""The facts of Apple silicon."""

import contextlib
import json

from ctxcert.facts import known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware.catalogue import Catalogue
from ctxcert_agent.hardware.host import Host, run_once
from ctxcert_agent.hardware.processes import Processes
from ctxcert_agent.hardware.survey import Accelerator, Survey


def parse_displays(text: str) -> tuple[str | None, int | None]:
    """The chip's name and its GPU cores. `_name` is no use: it may be a key such as kHW_AppleM1Item."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        for entry in json.loads(text)["SPDisplaysDataType"]:
            if entry.get("sppci_model", "").startswith("Apple "):
                cores = str(entry.get("sppci_cores"))
                return entry["sppci_model"], int(cores) if cores.isdecimal() else None
    return None, None


def survey(host: Host, backend: Processes, catalogue: Catalogue) -> Survey:
    name, cores = parse_displays(run_once(host, "system_profiler", "SPDisplaysDataType", "-json") or "")
    name = name or (run_once(host, "sysctl", "-n", "machdep.cpu.brand_string") or "").strip()
    if not name.startswith("Apple "):
        return Survey(problems=["The GPU of a Mac without Apple silicon is unreadable."], incomplete=True)
    size = (run_once(host, "sysctl", "-n", "hw.memsize") or "").strip()
    version = (run_once(host, "sysctl", "-n", "kern.osproductversion") or "").strip()
    facts = known(
        FACT_SOURCE_DRIVER,
        id="apple",
        device_kind="gpu",
        driver="metal",
        accelerator_model=name,
        gpu_cores=cores,
        memory_bytes=int(size) if size.isdecimal() else None,
        driver_version=version and f"macOS {version}",
    )
    facts = catalogue.complete(facts | known(FACT_SOURCE_DERIVED, interconnect="integrated"))
    if cores:  # chips of one name differ in cores, and so in speed
        facts |= known(FACT_SOURCE_DRIVER, accelerator_model=f"{name} ({cores}-core GPU)")
    # macOS has no list of a GPU's clients. One that maps the GPU's driver bundle has opened the device.
    uses_metal = any("AGXMetal" in (host.run("lsof", "-nP", "-Fn", "-p", str(pid)) or "") for pid in backend.pids)
    return Survey([Accelerator(facts, used=uses_metal or None)])
