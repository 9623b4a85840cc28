"""The table of accelerator readers. A new reader is a module in this package and a row here.

Modules are given by name and loaded on first use. A worker on a CPU host must not load a vendor's library, and no
worker may load the catalogue's parser.
"""

import importlib
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class DeviceReader:
    """Where one family of accelerators is read, and which devices belong to it."""

    # A module with `survey(host, on_bus, backend, catalogue) -> Survey`, which lists the devices and their facts.
    survey_module: str
    # A module with `open_watches(host, devices, stack) -> OpenWatches`, for readings during a turn. It may be the same.
    watch_module: str | None
    drivers: tuple[str, ...]  # the values that it gives the `driver` fact; PCI devices with these drivers are its own
    pci_vendor: str | None = None  # set if this vendor's PCI devices are its own even without a driver
    device_nodes: tuple[str, ...] = ()  # the beginnings of its devices' names under /dev/
    for_macos: bool = False  # it runs only on macOS, where the others do not

    def claims(self, pci_vendor: str, driver: str | None) -> bool:
        """Return whether a device on the PCI bus is this reader's."""
        return pci_vendor == self.pci_vendor or driver in self.drivers


DRM_DRIVERS = ("amdgpu", "xe", "i915")

READERS = [
    DeviceReader(
        survey_module="nvidia",
        watch_module="nvidia_watch",
        drivers=("nvidia",),
        pci_vendor="10de",
        device_nodes=("nvidia", "nvgpu", "nvhost", "nvmap"),
    ),
    DeviceReader(survey_module="drm", watch_module="drm_watch", drivers=DRM_DRIVERS, device_nodes=("kfd", "dri/")),
    DeviceReader(survey_module="apple", watch_module=None, drivers=("metal",), for_macos=True),
]


def load_module(name: str) -> ModuleType:
    """Import a module that the table names."""
    return importlib.import_module(f"{__package__}.{name}")
