"""What an agent may send. The gates trust their figures, so nonsense has to stop here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from google.protobuf.message import Message

from ctxcert.facts import FACTS, cell_id
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.cell_pb2 import RESULT_CLASS_RAW_BACKEND_CONTROL
from ctxcert.v1.run_pb2 import Run

_LARGEST_SAMPLE_BYTES = 32 * 1024
_MOST_SAMPLES = 10_000


def problem_with_sample(sample: pb.Sample, run: Run, result_class: int) -> str | None:
    name = f"sample {run.id}/{sample.index}"
    if sample.ByteSize() > _LARGEST_SAMPLE_BYTES:
        return f"{name} is oversized: {sample.ByteSize()} bytes, and the limit is {_LARGEST_SAMPLE_BYTES}"
    if problem := nonsense_in(sample):
        return f"{name} has {problem}"
    if (sample.tier_tokens, sample.short_context) != (run.tier_tokens, run.short_context):
        return f"{name} was never assigned: its run is at another tier"
    if sample.kind not in {pb.TURN_KIND_PRIME, *(step.kind for step in run.steps)} or sample.index >= _MOST_SAMPLES:
        return f"{name} was never assigned: its run has no such turn"
    if (sample.caller == pb.CALLER_RAW) != (result_class == RESULT_CLASS_RAW_BACKEND_CONTROL):
        return f"{name} was never assigned: it took another route than its cell names"
    return None


def problem_with_inventory(inventory: Inventory) -> str | None:
    if problem := nonsense_in(inventory):
        return f"the inventory has {problem}"
    for cell in (report.cell for backend in inventory.backends for report in backend.cells):
        if unknown := sorted(cell.facts.keys() - FACTS.keys()):
            return f"this aggregator does not know the fact {unknown[0]!r}; upgrade the aggregator before its agents"
        if cell.id != cell_id(cell):
            return f"the id of cell {cell.id[:40]!r} does not follow from its facts; upgrade the agent"
    return None


@dataclass(frozen=True)
class Nonsense:
    """A value that no sound message holds."""

    what: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.what}; {self.fix}" if self.fix else self.what


def nonsense_in(message: Message) -> Nonsense | None:
    """NaN is greater than no budget, so it would pass them all."""
    for field, held in message.ListFields():
        for value in held.values() if isinstance(held, Mapping) else held if field.is_repeated else [held]:
            if isinstance(value, float) and not 0 <= value < math.inf:
                return Nonsense(f"a negative or non-finite {field.name}")
            if field.enum_type and value not in field.enum_type.values_by_number:
                return Nonsense(f"an unknown {field.name}", "upgrade the aggregator before its agents")
            if isinstance(value, Message) and (problem := nonsense_in(value)):
                return problem
    return None
