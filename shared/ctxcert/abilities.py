"""What an agent can carry out, and what a piece of work needs.

An ability is the name of a field, such as `Workload.seed`, or of an enum value, such as `TURN_KIND_COLD`. What work
needs is read from its message, so a new field is asked of agents from the moment that it is set. An older agent would
ignore that field without a word.
"""

from collections.abc import Iterable

from google.protobuf.message import Message

from ctxcert.v1.agent_service_pb2 import Hello

# The aggregator's own bookkeeping. An agent that ignores these fields still does the same work.
BOOKKEEPING = frozenset({"Run.stage", "Step.evidence_before"})

# What the agents of releases 0.1.0 and 0.2.0 can do. They list no abilities, so this set must never change.
UNSTATED = frozenset(
    {
        "Budget.first_output_ms",
        "Budget.turn_ms",
        "Run.cell_id",
        "Run.cold_cutoff",
        "Run.id",
        "Run.nonce",
        "Run.short_context",
        "Run.steps",
        "Run.tier_tokens",
        "Run.untimed_limit_ms",
        "Run.warm_cutoff",
        "Run.workload",
        "Step.count",
        "Step.document",
        "Step.kind",
        "Step.probe_kinds",
        "Workload.history_turns",
        "Workload.output_tokens",
        "Workload.seed",
        "Workload.suffix_tokens",
        "PROBE_KIND_LOOKUP",
        "PROBE_KIND_TWO_STEP",
        "TURN_KIND_COLD",
        "TURN_KIND_EDIT",
        "TURN_KIND_HISTORY",
        "TURN_KIND_LOAD",
        "TURN_KIND_NEW_SESSION",
        "TURN_KIND_PROBE",
        "TURN_KIND_WARM",
    }
)


def abilities_of(hello: Hello) -> frozenset[str]:
    """Return what the agent that sent this hello can do."""
    return frozenset(hello.abilities) or UNSTATED


def needed_for(work: Message) -> set[str]:
    """Return the abilities that a run, or a part of one, needs: each field that is set and each value in use."""
    needed = set()
    for field, held in work.ListFields():
        name = f"{work.DESCRIPTOR.name}.{field.name}"
        if name in BOOKKEEPING:
            continue
        needed.add(name)
        values = held if field.is_repeated else [held]
        for value in values:
            if isinstance(value, Message):
                needed |= needed_for(value)
            elif field.enum_type:
                needed.add(field.enum_type.values_by_number[value].name)
    return needed


def missing(needed: Iterable[str], abilities: Iterable[str]) -> list[str]:
    """Return the needed abilities that an agent lacks, in order of name."""
    return sorted(set(needed) - set(abilities))
