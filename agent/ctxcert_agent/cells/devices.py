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
_BACKEND_IDENTITY = ("model_name", "backend_version", "backend_settings")


def host_report(description: Description, target: Target, cache_dir: Path) -> HostReport:
    """Return the devices that the backend uses for this model.

    With no model loaded, a backend on a GPU host looks as if it used the CPU. It is then given the devices that the
    model was last seen on.
    """
    if description.process is None:
        return HostReport({}, [], [_ELSEWHERE])
    in_use = describe_for(description.process.pids, catalogue_file=target.catalogue, cache_dir=cache_dir)
    if description.loaded is None:
        return in_use
    whole_host = describe_host(catalogue_file=target.catalogue, cache_dir=cache_dir)
    has_only_a_processor = len(whole_host.devices) == 1 and not whole_host.notes
    if has_only_a_processor:
        return in_use
    cache = Cache(cache_dir / "devices.jsonl")
    key = _cache_key(description, target, whole_host)
    remembered = cache.get(key)
    if description.loaded:
        current = _to_json(in_use)
        if current != remembered:
            cache.put(key, current)
        return in_use
    if remembered is None:
        return HostReport({}, [], [_UNLOADED])
    return _from_json(remembered)


def _cache_key(description: Description, target: Target, whole_host: HostReport) -> str:
    """Return a key that changes with everything that could move the model to other devices."""
    backend = [text_of(description.facts, name) for name in _BACKEND_IDENTITY]
    devices = []
    for device in whole_host.devices:
        devices.append([value_of(device.facts[name]) for name in _DEVICE_IDENTITY if name in device.facts])
    return repr([target.url, backend, devices, whole_host.notes])


def _to_json(report: HostReport) -> str:
    cell = Cell(facts=report.facts, devices=report.devices, notes=report.notes)
    return json_format.MessageToJson(cell, sort_keys=True)


def _from_json(text: str) -> HostReport:
    cell = json_format.Parse(text, Cell(), ignore_unknown_fields=True)
    return HostReport(dict(cell.facts), list(cell.devices), list(cell.notes))
