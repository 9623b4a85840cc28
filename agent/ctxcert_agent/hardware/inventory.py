"""The hardware facts of a cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxcert.facts import FACTS, Facts, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED
from ctxcert.v1.hardware_pb2 import Device
from ctxcert_agent.hardware import cpu
from ctxcert_agent.hardware.host import Host, read


@dataclass(frozen=True)
class HostReport:
    facts: Facts
    devices: list[Device]
    notes: list[str]


def describe_for(
    pids: Sequence[int], *, catalogue_file: Path | None = None, cache_dir: Path | None = None
) -> HostReport:
    host = Host()
    classes = [read(path) or "" for path in host.root.glob("sys/bus/pci/devices/*/class")]
    if host.system != "Linux" or any(kind.startswith(("0x03", "0x12")) for kind in classes):
        return HostReport({}, [], ["This host may have an accelerator, which cannot be read."])
    device = cpu.describe(host, pids, cache_dir)
    facts = {name: fact for name, fact in device.items() if name in FACTS}
    return HostReport(facts | known(FACT_SOURCE_DERIVED, accelerator_count=1), [Device(facts=device)], [])
