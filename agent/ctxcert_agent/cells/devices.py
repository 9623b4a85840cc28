"""The hardware behind a backend, also while it has no model loaded and so uses none."""

from pathlib import Path

from google.protobuf import json_format

from ctxcert.facts import text_of, value_of
from ctxcert.v1.cell_pb2 import Cell
from ctxcert_agent.backends.base import Description
from ctxcert_agent.cache import Cache
from ctxcert_agent.hardware.inventory import HostReport, describe_for, describe_host
from ctxcert_agent.target import Target

_ELSEWHERE = (
    "The backend's process was not found on this host (it may be remote, in a container or hidden), "
    "so this host's hardware is not taken for its own."
)
_UNLOADED = "The model has not been seen loaded on this hardware, so the devices that it gets are unknown."
_DEVICE_IDENTITY = ("id", "accelerator_model", "memory_bytes", "driver_version", "runtime_version", "interconnect")


def host_report(description: Description, target: Target, cache_dir: Path) -> HostReport:
    """An idle backend on a GPU host looks like a CPU one, so its devices are those it was last seen on."""
    if description.process is None:
        return HostReport({}, [], [_ELSEWHERE])
    report = describe_for(description.process.pids, catalogue_file=target.catalogue, cache_dir=cache_dir)
    if description.loaded is None:
        return report
    host = describe_host(catalogue_file=target.catalogue, cache_dir=cache_dir)
    if len(host.devices) == 1 and not host.notes:  # only the processor
        return report
    devices = [[value_of(d.facts[name]) for name in _DEVICE_IDENTITY if name in d.facts] for d in host.devices]
    settings = [text_of(description.facts, name) for name in ("model_name", "backend_version", "backend_settings")]
    cache, key = Cache(cache_dir / "devices.jsonl"), repr([target.url, settings, devices, host.notes])
    if description.loaded:
        seen = json_format.MessageToJson(
            Cell(facts=report.facts, devices=report.devices, notes=report.notes), sort_keys=True
        )
        if seen != cache.get(key):
            cache.put(key, seen)
        return report
    if (remembered := cache.get(key)) is None:
        return HostReport({}, [], [_UNLOADED])
    cell = json_format.Parse(remembered, Cell(), ignore_unknown_fields=True)
    return HostReport(dict(cell.facts), list(cell.devices), list(cell.notes))
