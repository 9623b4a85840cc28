"""Accelerators as the PCI bus shows them, with or without a working driver."""

import re
from dataclasses import dataclass
from pathlib import Path

from ctxcert.facts import Facts, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware.host import Host, read, read_int

NVIDIA, AMD, INTEL = "10de", "1002", "8086"
_DISPLAY, _PROCESSING_ACCELERATOR = 0x03, 0x12
# Management consoles and emulated screens: ASPEED, Matrox, QEMU, Cirrus, VMware, Amazon, Red Hat, virtio,
# VirtualBox, Hyper-V, Xen and Huawei.
_SCREENS_ONLY = re.compile(r"1a03|102b|1234|1013|15ad|1d0f|1b36|1af4|80ee|1414|5853|19e5")
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
# The PCI bridges of Intel's Thunderbolt 3, 4 and 5 controllers, and of ASMedia's USB4 controller.
_TUNNEL_BRIDGES = re.compile(r"8086:(157[68]|15(c0|d3|da|e7|ea|ef)|0b26|1136|578[06])|1b21:246[13]")

Link = tuple[int | None, int | None]  # generation and width


@dataclass(frozen=True)
class Function:
    address: str
    path: Path
    pci_id: str  # vendor, device and revision, as in 1002:744c:c8
    driver: str | None

    @property
    def vendor(self) -> str:
        return self.pci_id[:4]


def accelerators(host: Host) -> list[Function] | None:
    """None when the bus cannot be seen. A device that is handed to a virtual machine is not this host's."""
    try:
        paths = sorted((host.root / "sys/bus/pci/devices").iterdir())
    except OSError:
        return None
    found = []
    for path in paths:
        kind = (read_int(path / "class", 16) or 0) >> 16
        if kind in (_DISPLAY, _PROCESSING_ACCELERATOR):
            function = _function(path)
            screen_only = kind == _DISPLAY and _SCREENS_ONLY.fullmatch(function.vendor)
            if not screen_only and function.driver != "vfio-pci":
                found.append(function)
    return found


def _function(path: Path) -> Function:
    fields = dict(re.findall(r"^(\w+)=(.*)$", read(path / "uevent") or "", re.MULTILINE))
    numbers = [read_int(path / name, 16) or 0 for name in ("vendor", "device", "revision")]
    pci_id = fields.get("PCI_ID", f"{numbers[0]:04x}:{numbers[1]:04x}").lower()
    return Function(path.name, path.resolve(), f"{pci_id}:{numbers[2]:02x}", fields.get("DRIVER"))


def device_path(host: Host, address: str) -> Path:
    return (host.root / "sys/bus/pci/devices" / address).resolve()


def _bridges(path: Path) -> list[Path]:
    """From the nearest to the root port."""
    return [parent for parent in path.parents if re.fullmatch(r"[0-9a-f]+:..:..\.\d", parent.name)]


def parse_generation(speed: str | None) -> int | None:
    match = re.match(r"(\d+(?:\.\d+)?) ?GT/s", speed or "")
    return _GENERATIONS.get(float(match[1])) if match else None


def parse_amd_levels(text: str, *, active: bool = False) -> list[tuple[int, int]]:
    """The generation and width of each line of amdgpu's pp_dpm_pcie, or only of those with a star."""
    return [
        (generation, int(width))
        for speed, width, rest in re.findall(r"([\d.]+ ?GT/s),? x(\d+)(.*)", text)
        if (generation := parse_generation(speed)) and ("*" in rest or not active)
    ]


def read_link(path: Path, which: str) -> Link:
    """`which` is max or current. A width of 0 or 255 means that there is no link to speak of."""
    width = read_int(path / f"{which}_link_width")
    return parse_generation(read(path / f"{which}_link_speed")), width if width and width <= 32 else None


def edge(function: Function) -> Path | None:
    """The function that faces the slot. AMD and Intel cards put a switch of their own before the GPU."""
    bridges = _bridges(function.path)
    if len(bridges) >= 3 and all(_function(bridge).vendor == function.vendor for bridge in bridges[:2]):
        return bridges[1]
    # An Arc GPU's own function always claims generation 1, x1.
    return None if function.vendor == INTEL else function.path


def is_external(path: Path) -> bool:
    bridges = _bridges(path)
    return any(read(part / "removable") == "removable" for part in (path, *bridges)) or any(
        _TUNNEL_BRIDGES.match(_function(bridge).pci_id) for bridge in bridges
    )


def link_facts(path: Path | None, card: Link, fabrics: list[str]) -> Facts:
    """What card and slot can do together. The current link is no fact, because it slows when idle."""
    generation, width = card
    if path and is_external(path):  # a tunnel's ports report a nominal speed, whatever they carry
        return known(FACT_SOURCE_DERIVED, interconnect="Thunderbolt/USB4 eGPU")
    bridges = _bridges(path) if path else []
    slot = read_link(bridges[0], "max") if bridges else (None, None)
    parts = list(fabrics)
    if generation and width:
        parts.insert(0, f"PCIe {min(generation, slot[0] or generation)}.0 x{min(width, slot[1] or width)}")
    return known(FACT_SOURCE_DRIVER, interconnect=", ".join(parts), pcie_generation=generation, pcie_width=width)
