"""Turning a target into a cell: facts from the backend, its files, the host and the operator."""

import asyncio
import uuid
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
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.callers.generations import generation_of, read_version
from ctxcert_agent.cells.devices import host_report
from ctxcert_agent.model.files import read_model
from ctxcert_agent.target import Target
from ctxcert_agent.workload.own_code import code_digest
from ctxcert_agent.workload.probes import probe_digest

_THIS_PROCESS = f"unseen-{uuid.uuid4().hex[:12]}"


@dataclass(frozen=True)
class Found:
    cell: Cell
    target: Target  # with the backend's kind and the model settled
    pids: list[int]


async def find_cell(target: Target, cache_dir: Path, route: Facts | None = None) -> Found:
    """`route` saves reading `route_facts` again for each model of one backend."""
    async with connect(target) as backend:
        description = await backend.describe()
        host = await asyncio.to_thread(host_report, description, target, cache_dir)
        if target.may_load and description.process and description.loaded is False and not host.facts:
            await backend.load()
            description = await backend.describe()
            host = await asyncio.to_thread(host_report, description, target, cache_dir)
    cell = Cell(
        result_class=cell_pb2.RESULT_CLASS_RAW_BACKEND_CONTROL,
        capacity=description.capacity,
        shape=description.shape,
        backend_instance=description.instance or (description.process.instance if description.process else ""),
        devices=host.devices,
        notes=[*description.notes, *host.notes],
    )
    facts = description.facts | known(fact_pb2.FACT_SOURCE_BACKEND, backend=backend.name)
    facts |= host.facts | (route or await route_facts(target))
    if version := text_of(facts, "contenox_version"):
        cell.result_class = cell_pb2.RESULT_CLASS_CONTENOX_PRODUCT_PATH
        if version != (tried_as := generation_of(version, backend.name).version):
            cell.notes.append(f"ctxcert has not been run against contenox {version}; it is driven as {tried_as} is.")
    facts |= await asyncio.to_thread(_model_facts, cell, description, cache_dir)
    facts = known(fact_pb2.FACT_SOURCE_DERIVED, offload=_offload(cell, facts, description)) | facts
    declared = {name: fact_table.declare(name, text) for name, text in target.facts.items()}
    _add_declared(cell, facts, declared, host.facts)
    read_window = "window_tokens" in description.facts
    if not cell.backend_instance and not read_window:
        cell.backend_instance = _THIS_PROCESS  # nothing would show a change, so no earlier sample is trusted
    for name, fact in facts.items():
        cell.facts[name].CopyFrom(fact)
    cell.unknown_facts.extend(name for name, spec in FACTS.items() if spec.declarable and name not in facts)
    cell.id = fact_table.cell_id(cell)
    settled = replace(target, backend=backend.name, model=backend.model, may_load=False)
    return Found(cell, settled, description.process.pids if description.process else [])


def _model_facts(cell: Cell, description: Description, cache_dir: Path) -> Facts:
    if description.weights is None:
        return {}
    try:
        model = read_model(description.weights)
        holds_it_from_start = description.process if description.loaded is None else None
        if holds_it_from_start and any(map(holds_it_from_start.predates, model.files)):
            cell.notes.append(
                "The model's file changed after the server started, and may not be what it serves; restart it."
            )
            return {}
        cell.shape.CopyFrom(model.shape)
        if "model_digest" in description.facts or not model.files:
            return model.facts
        digest = weights_digest(model.files, cache_dir)
        return model.facts | known(fact_pb2.FACT_SOURCE_MODEL_FILE, model_digest=digest)
    except (ConfigError, OSError) as error:
        cell.notes.append(f"The model's files could not be read: {error}.")
        return {}


async def route_facts(target: Target) -> Facts:
    """The operator's chain and code are named by digest. None of their text enters a cell."""
    code = await asyncio.to_thread(code_digest, target.context_dir) if target.context_dir else None
    facts = known(fact_pb2.FACT_SOURCE_DERIVED, probe_digest=probe_digest(), context_digest=code)
    if target.contenox is None:
        return facts
    # Asked each time: the program may be a wrapper, which stays the same when contenox is upgraded.
    facts |= known(fact_pb2.FACT_SOURCE_BACKEND, contenox_version=await read_version(target.contenox))
    return facts | known(fact_pb2.FACT_SOURCE_DERIVED, chain_digest=Chain(target.chain).digest)


def _offload(cell: Cell, facts: Facts, description: Description) -> str | None:
    """Only a shortfall can be told from settings. That all of the model arrived takes the driver's word."""
    if text_of(facts, "device_kind") == "cpu" or description.gpu_layer_limit == 0:
        return "none"
    short = description.gpu_layer_limit is not None and description.gpu_layer_limit < cell.shape.layers
    return "partial" if short or description.keeps_part_on_cpu else None


def _add_declared(cell: Cell, facts: Facts, declared: Facts, hardware: Facts) -> None:
    """The operator fills gaps and cannot overrule a reading, with two exceptions.

    `device_kind` names the device that the model is meant to be on; if it is elsewhere, that is a fallback.
    A published figure beats one that was measured or looked up.
    """
    meant, found = text_of(declared, "device_kind"), text_of(facts, "device_kind")
    if meant and found and meant != found and meant != "cpu":
        for name in hardware:
            del facts[name]
        if meant == "appliance":
            del cell.devices[:]
    for name, fact in declared.items():
        read = facts.get(name)
        if read is None or read.source in (fact_pb2.FACT_SOURCE_MEASURED, fact_pb2.FACT_SOURCE_CATALOGUE):
            facts[name] = fact
        elif value_of(read) != value_of(fact):
            cell.notes.append(f"{name} was declared as {value_of(fact)} but reads {value_of(read)}, which is kept.")
