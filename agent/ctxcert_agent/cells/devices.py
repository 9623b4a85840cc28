"""The hardware behind a backend, also while it has no model loaded and so uses none."""

from pathlib import Path

from google.protobuf import json_format

from ctxcert.facts import text_of, value_of
from ctxcert.v1.cell_pb2 import Cell
from ctxcert_agent import sharing
from ctxcert_agent.backends.base import Description
from ctxcert_agent.cache import Cache
from ctxcert_agent.hardware import cpu
from ctxcert_agent.hardware.host import HostView
from ctxcert_agent.hardware.inventory import HostReport, describe_for, describe_host, report
from ctxcert_agent.target import Target

_ELSEWHERE = (
    "No process on this host was found to run the model, so this host's hardware is not taken for the backend's. "
    "It may be remote, behind an HTTP proxy or hidden from this user. Give the server's own address, or run ctxcert "
    "beside it as its user, or declare the hardware facts."
)
_UNLOADED = "The model has not been seen loaded on this hardware, so the devices that it gets are unknown."
_DEVICE_IDENTITY = ("id", "accelerator_model", "memory_bytes", "driver_version", "runtime_version", "interconnect")
_BACKEND_IDENTITY = ("model_name", "backend_version", "backend_settings")


def host_report(description: Description, target: Target, cache_dir: Path) -> HostReport:
    """Return the devices that the backend uses for this model.

    With no model loaded, a backend on a GPU host looks as if it used the CPU. It is then given the devices that the
    model was last seen on.
    """
    process = description.model_process
    if process is None:
        return HostReport({}, [], [_ELSEWHERE])
    if description.devices_elsewhere:
        return HostReport({}, [], [description.devices_elsewhere])
    in_use = sharing.once(
        ("devices", *process.pids),
        lambda: describe_for(process.pids, catalogue_file=target.catalogue, cache_dir=cache_dir),
    )
    description.check_process()
    if _runs_on_the_processor(description, target, in_use):
        return report([cpu.describe(HostView(), process.pids, cache_dir)], [])
    if description.loaded is None:
        return in_use
    whole_host = sharing.once("host", lambda: describe_host(catalogue_file=target.catalogue, cache_dir=cache_dir))
    has_only_a_processor = len(whole_host.devices) == 1 and not whole_host.notes
    if has_only_a_processor:
        return in_use
    cache = Cache(cache_dir / "devices.jsonl")
    key = _cache_key(description, target, whole_host)
    remembered = cache.get(key)
    if description.loaded:
        cache.put(key, _to_json(in_use))
        return in_use
    if remembered is None:
        return HostReport({}, [], [_UNLOADED])
    return _from_json(remembered)


def _runs_on_the_processor(description: Description, target: Target, in_use: HostReport) -> bool:
    """Return whether a backend that shows on a GPU does no work there.

    With no layer on it, a card still reads the prompts. An integrated GPU, which a Mac's every process shows on, is
    left out if the operator declares the processor.
    """
    if text_of(in_use.facts, "device_kind") == "cpu":
        return False
    if description.uses_no_gpu:
        return True
    is_declared = target.facts.get("device_kind", "").strip().lower() == "cpu"
    return is_declared and description.gpu_layer_limit == 0 and text_of(in_use.facts, "interconnect") == "integrated"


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
