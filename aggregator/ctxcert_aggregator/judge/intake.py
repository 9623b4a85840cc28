"""What an agent may send. The gates trust their figures, so nonsense has to stop here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from ctxcert import limits
from ctxcert.facts import CELL_ID_VERSION, FACTS, cell_id, id_version
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.cell_pb2 import RESULT_CLASS_RAW_BACKEND_CONTROL, Cell
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import CALLER_RAW, Sample
from ctxcert_aggregator.judge.skew import problem_with_work
from ctxcert_aggregator.judge.turn_kinds import PRIME

_MOST_SAMPLES = 10_000
_UPGRADE_AGGREGATOR = "upgrade the aggregator before its agents"
_MAY_BE_NONSENSE = {
    FieldDescriptor.CPPTYPE_FLOAT,
    FieldDescriptor.CPPTYPE_DOUBLE,
    FieldDescriptor.CPPTYPE_ENUM,
    FieldDescriptor.CPPTYPE_MESSAGE,
}


@dataclass(frozen=True)
class Nonsense:
    """A value that no sound message holds."""

    what: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.what}; {self.fix}" if self.fix else self.what


def problem_with_sample(sample: Sample, run: Run, result_class: int) -> str | None:
    """Return why a sample may not be stored as a turn of this run, or None if it may."""
    name = f"sample {run.id}/{sample.index}"
    if sample.ByteSize() > limits.SAMPLE_BYTES:
        return f"{name} is oversized: {sample.ByteSize()} bytes, and the limit is {limits.SAMPLE_BYTES}"
    if nonsense := nonsense_in(sample):
        return f"{name} has {nonsense}"
    if difference := _difference_from_assignment(sample, run, result_class):
        return f"{name} was never assigned: {difference}"
    return None


def _difference_from_assignment(sample: Sample, run: Run, result_class: int) -> str | None:
    if sample.tier_tokens != run.tier_tokens or sample.short_context != run.short_context:
        return "its run is at another tier"
    assigned_kinds = {PRIME} | {step.kind for step in run.steps}
    if sample.kind not in assigned_kinds or sample.index >= _MOST_SAMPLES:
        return "its run has no such turn"
    went_raw = sample.caller == CALLER_RAW
    should_go_raw = result_class == RESULT_CLASS_RAW_BACKEND_CONTROL
    if went_raw != should_go_raw:
        return "it took another route than its cell names"
    return problem_with_work(sample, run)


def problem_with_inventory(inventory: Inventory) -> str | None:
    """Return why an inventory cannot be read, or None if it can."""
    if nonsense := nonsense_in(inventory):
        return f"the inventory has {nonsense}"
    for backend in inventory.backends:
        for report in backend.cells:
            if problem := _problem_with_cell(report.cell):
                return problem
    return None


def _problem_with_cell(cell: Cell) -> str | None:
    """Check a cell's id by the version that made it, so that older agents stay welcome."""
    if unknown := sorted(cell.facts.keys() - FACTS.keys()):
        return f"this aggregator does not know the fact {unknown[0]!r}; {_UPGRADE_AGGREGATOR}"
    version = id_version(cell.id)
    if version is not None and version > CELL_ID_VERSION:
        return f"this aggregator does not know version {version} of cell ids; {_UPGRADE_AGGREGATOR}"
    if version is None or cell.id != cell_id(cell, version):
        return f"the id of cell {cell.id[:40]!r} does not follow from its facts; upgrade the agent"
    return None


def nonsense_in(message: Message) -> Nonsense | None:
    """Return the first value in a message that makes no sense. NaN is over no budget, so it would pass them all."""
    for field, held in message.ListFields():
        if field.cpp_type not in _MAY_BE_NONSENSE:
            continue
        for value in _values(held) if field.is_repeated else [held]:
            if isinstance(value, float) and not 0 <= value < math.inf:
                return Nonsense(f"a negative or non-finite {field.name}")
            if field.enum_type and value not in field.enum_type.values_by_number:
                return Nonsense(f"an unknown {field.name}", _UPGRADE_AGGREGATOR)
            if isinstance(value, Message) and (nonsense := nonsense_in(value)):
                return nonsense
    return None


def _values(repeated: Any) -> Iterable[Any]:
    if isinstance(repeated, Mapping):
        return repeated.values()
    return list(repeated)
