"""What a vendor's reader provides for readings during a turn."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ctxcert.v1.hardware_pb2 import DeviceState
from ctxcert_agent.hardware.processes import BackendProcesses

BUSY_PERCENT = 20  # below this a device's link may be asleep, so it is not read


class TurnReading(NamedTuple):
    state: DeviceState
    held_bytes: int | None  # the memory that the backend holds on the device


class DeviceWatch(Protocol):
    """Reads one device through turn after turn."""

    def begin(self) -> None:
        """Start a turn, and forget the last one."""

    def poll(self) -> None:
        """Read what shows only under load. It is called from another thread, so it must be cheap."""

    def end(self, backend: BackendProcesses) -> TurnReading:
        """Return what was seen since `begin`."""


@dataclass
class OpenWatches:
    watches: list[DeviceWatch] = field(default_factory=list)
    lost_ids: list[str] = field(default_factory=list)  # devices that the driver has lost, and that have no watch
