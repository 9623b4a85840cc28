"""The facts of AMD and Intel GPUs, from sysfs, and of accelerators for which there is no reader."""

import re
from collections.abc import Sequence

from ctxcert.facts import Facts, known, text_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_CATALOGUE, FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware import cpu, drm_clients, pci
from ctxcert_agent.hardware.catalogue import Catalogue
from ctxcert_agent.hardware.host import Host, read, read_int, run_once
from ctxcert_agent.hardware.processes import Processes
from ctxcert_agent.hardware.survey import Accelerator, Survey

DRIVERS = ("amdgpu", "xe", "i915")
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"
# Vulkan and ROCm open every device to list it, and leave a few buffers there.
_IN_USE_BYTES = 32 * 2**20


def survey(host: Host, on_bus: Sequence[pci.Function], backend: Processes, catalogue: Catalogue) -> Survey:
    found = Survey()
    for function in on_bus:
        if function.driver not in DRIVERS:
            cause = f"ctxcert cannot read its driver, {function.driver}" if function.driver else "it has no driver"
            found.problems.append(f"Accelerator {function.pci_id} at {function.address} is unreadable: {cause}.")
            is_card = function.vendor in (pci.AMD, pci.INTEL) and not function.address.startswith("0000:00:")
            found.broken |= is_card and function.driver is None
            continue
        facts = _describe(host, function, catalogue)
        unified = text_of(facts, "interconnect") == "integrated"
        held = drm_clients.held_bytes(host, function.address, backend, unified=unified)
        found.accelerators.append(Accelerator(facts, None if held is None else held >= _IN_USE_BYTES, held))
    return found


def _describe(host: Host, function: pci.Function, catalogue: Catalogue) -> Facts:
    # Only a driver built outside the kernel's tree has a version of its own.
    version = read(host.root / f"sys/module/{function.driver}/version") or f"in Linux {host.release}"
    facts = known(
        FACT_SOURCE_DRIVER,
        id=function.address,
        device_kind="gpu",
        driver=function.driver,
        pci_id=function.pci_id,
        driver_version=f"{function.driver} {version}",
    )
    reader = _amd if function.driver == "amdgpu" else _intel
    facts = catalogue.complete(reader(host, function, facts, catalogue))
    vendor = "AMD" if function.vendor == pci.AMD else "Intel"
    return known(FACT_SOURCE_DERIVED, accelerator_model=f"{vendor} GPU {function.pci_id}") | facts


def _amd(host: Host, function: pci.Function, facts: Facts, catalogue: Catalogue) -> Facts:
    path = function.path
    vram, gtt = read_int(path / "mem_info_vram_total"), read_int(path / "mem_info_gtt_total")
    rocm = read(host.root / "opt/rocm/.info/version")
    facts = facts | known(FACT_SOURCE_DRIVER, runtime_version=rocm and f"ROCm {rocm}")
    if not catalogue.variants(facts):
        names = read(host.root / "usr/share/libdrm/amdgpu.ids") or ""
        facts |= known(FACT_SOURCE_CATALOGUE, accelerator_model=parse_amdgpu_ids(names, function.pci_id))
        facts |= known(FACT_SOURCE_DRIVER, accelerator_model=read(path / "product_name"))
    # An APU has a token amount of VRAM, made by no one, and works from the host memory that it may map.
    is_apu = bool(vram and vram <= 4 * 2**30 and not read(path / "mem_info_vram_vendor"))
    if catalogue.is_unified(facts) or (is_apu and not read(path / "pp_dpm_pcie")):
        return facts | known(FACT_SOURCE_DERIVED, memory_bytes=vram and gtt and vram + gtt, interconnect="integrated")
    edge = pci.edge(function) or path
    levels = pci.parse_amd_levels(read(path / "pp_dpm_pcie") or "")
    link = pci.read_link(edge, "max")
    if edge == path and levels:  # the GPU's own function shows the link inside the card, always x16
        link = max(levels)
    hive = read_int(path / "xgmi_hive_info/xgmi_hive_id")
    facts |= known(FACT_SOURCE_DRIVER, memory_bytes=vram)
    return facts | pci.link_facts(edge, link, ["Infinity Fabric"] if hive else [])


def parse_amdgpu_ids(text: str, pci_id: str) -> str | None:
    _, device, revision = pci_id.split(":")
    match = re.search(rf"^{device},\s*{revision},\s*(.+)$", text, re.MULTILINE | re.IGNORECASE)
    return match[1].strip() if match else None


def _intel(host: Host, function: pci.Function, facts: Facts, catalogue: Catalogue) -> Facts:
    if function.address == _INTEL_INTEGRATED_ADDRESS:
        shared = cpu.system_memory_bytes(host)
        return facts | known(FACT_SOURCE_DERIVED, memory_bytes=shared, interconnect="integrated")
    # sysfs has no memory size, and without the card's bridges no link.
    size, link = parse_xpu_smi(run_once(host, "xpu-smi", "discovery", "-d", function.address) or "")
    if edge := pci.edge(function):
        link = pci.read_link(edge, "max")
    facts = facts | catalogue.only_size(facts) | known(FACT_SOURCE_DRIVER, memory_bytes=size)
    return facts | pci.link_facts(edge, link, [])


def parse_xpu_smi(text: str) -> tuple[int | None, pci.Link]:
    """Memory size and link. Its bus width is left alone: it gives 384 bits for the 192-bit B580."""

    def figure(label: str) -> int | None:
        match = re.search(rf"{label}: (\d+)", text)
        return (int(match[1]) or None) if match else None

    size_mib = figure("Memory Physical Size")
    return size_mib and size_mib * 2**20, (figure("PCIe Generation"), figure("PCIe Max Link Width"))
