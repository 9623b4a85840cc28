"""Turning a target into a cell: facts from the backend, its files, the host and the operator."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from ctxcert import facts as fact_table
from ctxcert.errors import ConfigError
from ctxcert.facts import FACTS, Facts, known, text_of, value_of
from ctxcert.v1 import cell_pb2, fact_pb2
from ctxcert.v1.cell_pb2 import Cell
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.registry import connect
from ctxcert_agent.cache import weights_digest
from ctxcert_agent.callers.chain import chain_digest
from ctxcert_agent.callers.contenox import read_version
from ctxcert_agent.config import Target
from ctxcert_agent.hardware.inventory import describe_for
from ctxcert_agent.model.files import read_model
from ctxcert_agent.workload.probes import probe_digest

_HARDWARE_FACTS = [
    "accelerator_model",
    "accelerator_count",
    "memory_bytes",
    "memory_bandwidth_gb_s",
    "memory_bus_bits",
    "memory_type",
    "interconnect",
    "driver_version",
    "runtime_version",
]


@dataclass(frozen=True)
class Found:
    cell: Cell
    target: Target  # with the backend's kind and the model settled
    pids: list[int]


async def find_cell(target: Target, cache_dir: Path) -> Found:
    async with connect(target) as backend:
        description = await backend.describe()
    cell = Cell(
        result_class=cell_pb2.RESULT_CLASS_RAW_BACKEND_CONTROL,
        capacity=description.capacity,
        shape=description.shape,
        backend_instance=description.instance or (description.process.instance if description.process else ""),
        notes=description.notes,
    )
    facts = description.facts | known(fact_pb2.FACT_SOURCE_BACKEND, backend=backend.name)
    facts |= known(fact_pb2.FACT_SOURCE_DERIVED, probe_digest=probe_digest())
    if target.contenox:
        cell.result_class = cell_pb2.RESULT_CLASS_CONTENOX_PRODUCT_PATH
        facts |= known(fact_pb2.FACT_SOURCE_BACKEND, contenox_version=await read_version(target.contenox))
        facts |= known(fact_pb2.FACT_SOURCE_DERIVED, chain_digest=chain_digest())
    facts |= await asyncio.to_thread(_model_facts, cell, description, cache_dir)
    facts |= await asyncio.to_thread(_host_facts, cell, description, target, cache_dir)
    facts = known(fact_pb2.FACT_SOURCE_DERIVED, offload=_offload(cell, facts, description)) | facts
    _add_declared(cell, facts, {name: fact_table.declare(name, text) for name, text in target.facts.items()})
    for name, fact in facts.items():
        cell.facts[name].CopyFrom(fact)
    cell.unknown_facts.extend(name for name, spec in FACTS.items() if spec.declarable and name not in facts)
    cell.id = fact_table.cell_id(cell)
    settled = replace(target, backend=backend.name, model=backend.model)
    return Found(cell, settled, description.process.pids if description.process else [])


def _model_facts(cell: Cell, description: Description, cache_dir: Path) -> Facts:
    if description.weights is None:
        return {}
    try:
        model = read_model(description.weights)
        cell.shape.CopyFrom(model.shape)
        if "model_digest" in description.facts or not model.files:
            return model.facts
        digest = weights_digest(model.files, cache_dir)
        return model.facts | known(fact_pb2.FACT_SOURCE_MODEL_FILE, model_digest=digest)
    except (ConfigError, OSError) as error:
        cell.notes.append(f"The model's files could not be read: {error}.")
        return {}


def _host_facts(cell: Cell, description: Description, target: Target, cache_dir: Path) -> Facts:
    if description.process is None:
        cell.notes.append(
            "The backend's process was not found on this host (it may be remote, in a container or another "
            "user's), so this host's hardware is not taken for its own."
        )
        return {}
    host = describe_for(description.process.pids, catalogue_file=target.catalogue, cache_dir=cache_dir)
    cell.devices.extend(host.devices)
    cell.notes.extend(host.notes)
    return host.facts


def _offload(cell: Cell, facts: Facts, description: Description) -> str | None:
    """Only a shortfall can be told from settings. That all of the model arrived takes the driver's word."""
    if text_of(facts, "device_kind") == "cpu" or description.gpu_layer_limit == 0:
        return "none"
    layers = sum(group.count for group in cell.shape.cache_layers)
    short = description.gpu_layer_limit is not None and description.gpu_layer_limit < layers
    return "partial" if short or description.keeps_part_on_cpu else None


def _add_declared(cell: Cell, facts: Facts, declared: Facts) -> None:
    """The operator fills gaps and cannot overrule a reading, with two exceptions.

    `device_kind` names the device that the model is meant to be on; if it is elsewhere, that is a fallback.
    A published figure beats one that was measured or looked up.
    """
    meant, found = text_of(declared, "device_kind"), text_of(facts, "device_kind")
    if meant and found and meant != found and meant != "cpu":
        for name in ("device_kind", *_HARDWARE_FACTS):
            facts.pop(name, None)
        if meant == "appliance":
            del cell.devices[:]
    for name, fact in declared.items():
        read = facts.get(name)
        if read is None or read.source in (fact_pb2.FACT_SOURCE_MEASURED, fact_pb2.FACT_SOURCE_CATALOGUE):
            facts[name] = fact
        elif value_of(read) != value_of(fact):
            cell.notes.append(f"{name} was declared as {value_of(fact)} but reads {value_of(read)}, which is kept.")
