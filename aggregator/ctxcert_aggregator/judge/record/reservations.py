"""Why a record can be only provisional."""

from collections.abc import Iterator

from ctxcert.facts import FACTS, text_of
from ctxcert.tiers import METHOD
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH, Cell
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Reservation
from ctxcert_aggregator.judge.climb.ladder import Ladder
from ctxcert_aggregator.judge.evidence import CLIMBS, PASS, Climb, Evidence
from ctxcert_aggregator.judge.gates import fallback
from ctxcert_aggregator.policy.profiles import checks_quality, checks_tool_calls, is_agent

OLD_AGENT = "old_agent"
CUT_SHORT = "cut_short"


def reservations(evidence: Evidence, ladder: Ladder) -> Iterator[Reservation]:
    """Yield each reason why this evidence can support only a provisional figure."""
    cell = evidence.cell
    if cell.result_class != RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        sentence = "The requests did not go through contenox; install it, and leave out --raw, or raw in agent.toml."
        yield Reservation(code="raw", sentence=sentence)
    if evidence.level != LEVEL_FULL:
        sentence = 'Level quick is only a short test; pass --level full, or set level = "full" in a fleet.'
        yield Reservation(code="quick", sentence=sentence)
    if ends_unconfirmed(evidence, ladder):
        sentence = "The time ran out before any tier was confirmed; run the same command again, or raise --max-time."
        yield Reservation(code=CUT_SHORT, sentence=sentence)
    if not checks_quality(evidence.profile):
        sentence = (
            "The quality of the answers was not checked; set quality.floor or quality.keep above 0 in the policy."
        )
        yield Reservation(code="quality_unchecked", sentence=sentence)
    if is_agent(evidence.profile) and not checks_tool_calls(evidence.profile):
        sentence = "Tool calls were not checked; set tool_calls.floor above 0 in the policy."
        yield Reservation(code="tool_calls_unchecked", sentence=sentence)
    if any(sample.method < METHOD for sample in evidence.samples):
        sentence = (
            "The agent is of release 0.2.0 or earlier: it repeats its timed text, does not check the timed answers, "
            "and cannot tell filler or a replayed stream from real output; upgrade the agent."
        )
        yield Reservation(code=OLD_AGENT, sentence=sentence)
    if missing := missing_facts(cell):
        remedy = "give each with --fact NAME=VALUE, or under facts in agent.toml"
        sentence = f"These facts about the model and the machine could not be read: {', '.join(missing)}; {remedy}."
        yield Reservation(code="unknown_facts", sentence=sentence)
    if text_of(cell.facts, "device_kind") and _passed_without_placement(ladder):
        sentence = (
            "Nothing shows that all of the model is on the accelerator; if it is, declare the fact offload=full "
            "with --fact, or under facts in agent.toml."
        )
        yield Reservation(code="placement_unchecked", sentence=sentence)


def missing_facts(cell: Cell) -> list[str]:
    """Return the names of the facts that a certificate needs and the cell lacks."""
    return [name for name, spec in FACTS.items() if spec.required and name not in cell.facts]


def ends_unconfirmed(evidence: Evidence, ladder: Ladder) -> bool:
    """Return whether the time ran out before a tier was confirmed. The record then gives what screening has shown."""
    return evidence.out_of_time and evidence.level == LEVEL_FULL and not ladder.highest(Climb.BOTH, confirmed=True)


def _passed_without_placement(ladder: Ladder) -> bool:
    """Return whether some tier passed although nothing showed where the model was."""
    for rung in ladder.rungs:
        passed = all(rung.verdict(climb) == PASS for climb in CLIMBS)
        placement_shown = any(check.gate.check is fallback.check for check in rung.checks)
        if passed and not placement_shown:
            return True
    return False
