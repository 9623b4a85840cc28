"""What a ladder's state means for its job."""

from collections.abc import Container

from ctxcert.text.units import format_tokens
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.evidence import FAIL, Evidence
from ctxcert_aggregator.judge.forecast import RUN_START_MS
from ctxcert_aggregator.judge.ladder import Ladder

# A restart of the backend may mend these, and changes no fact of the cell.
_PASSING_GATES = {"fallback", "stability"}
_CELL_GATES = _PASSING_GATES | {"clamp", "fit"}


def lowest_failure(ladder: Ladder, gates: Container[str] | None = None) -> tuple[int, str] | None:
    failures = ((rung.tokens, check) for rung in ladder.rungs for check in rung.checks if check.verdict == FAIL)
    return next(
        (
            (tier, f"{format_tokens(tier)} {check.gate}: {check.sentence}")
            for tier, check in failures
            if gates is None or check.gate in gates
        ),
        None,
    )


def lowest_fault(ladder: Ladder) -> tuple[int, str] | None:
    """A failure that no budget has a part in, and that so speaks against the cell's other profiles too."""
    return lowest_failure(ladder, _CELL_GATES)


def deserves_retry(record: Record) -> bool:
    """Nothing passed, and not for a reason that would hold next time. A model that is too slow waits for renewal."""
    failed = set(record.tiers[0].failed_gates)
    return not (record.certified_context or record.provisional_context) and (
        not failed or bool(failed & _PASSING_GATES)
    )


def measuring_ms(evidence: Evidence) -> float:
    return sum(sample.turn_ms for sample in evidence.samples) + RUN_START_MS * len(evidence.runs)
