"""The gates `first_output`, `decode` and `turn`. A turn that misses any one budget is a miss for all three."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ctxcert.messages import label
from ctxcert.text.units import format_ms
from ctxcert.v1.record_pb2 import Verdict
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import TurnKind
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.percentiles import percentiles_of
from ctxcert_aggregator.judge.scoring import Flaw, ScoredTurn, TimeFigure, count_hits, count_misses, limits
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import TIMED, TURN_KINDS, Kind

_NAMES = {
    TimeFigure.FIRST_OUTPUT: "first output",
    TimeFigure.DECODE: "time per token",
    TimeFigure.TURN: "turn time",
}
_ADVICE = {
    TimeFigure.FIRST_OUTPUT: "try a smaller model, a larger prefill batch or a looser profile",
    TimeFigure.DECODE: "try a smaller model or quantization, or a looser profile",
    TimeFigure.TURN: "try fewer output tokens, a smaller model or a looser profile",
}


class _Count(NamedTuple):
    verdict: Verdict.ValueType
    lacking: int  # turns or conversations that would pass, if none of them misses
    progress: int  # rises with every one that counts


def check(tier: Tier, kind: Kind, figure: TimeFigure) -> Finding | None:
    """Judge one figure of one kind of turn. Only a figure that was missed fails, and only `turn` asks for more."""
    if not TURN_KINDS[kind].is_assigned(tier.profile):
        return None
    turns = tier.scored(kind)
    count = _count_conversations(tier, kind) if TIMED[kind].is_conversation else _count_turns(tier, kind)
    name = label(TurnKind, kind)
    counted = count_hits(turns) + count_misses(turns)
    if count.verdict == INCONCLUSIVE:
        if figure != TimeFigure.TURN:
            return None
        need = Need(Step(kind=kind, count=count.lacking, evidence_before=count.progress))
        return Finding(INCONCLUSIVE, f"Too few {name} turns to judge ({counted}).", need, _commonest_exclusion(turns))

    budget = format_ms(limits(tier.profile, kind)[figure])
    late = [turn for turn in turns if figure in turn.missed]
    if count.verdict == PASS:
        p95 = format_ms(percentiles_of(turns, figure).p95)
        sentence = (
            f"p95 {name} {_NAMES[figure]} was {p95} against a budget of {budget}; "
            f"{len(late)} of {counted} turns missed it."
        )
        return Finding(PASS, sentence)
    if not late:
        return None
    sentence = (
        f"{name.capitalize()} {_NAMES[figure]} was {_slowest(late, figure)} against a budget of {budget} "
        f"in {len(late)} of {counted} turns; {_ADVICE[figure]}."
    )
    return Finding(FAIL, sentence)


def _count_turns(tier: Tier, kind: Kind) -> _Count:
    rule = tier.rule(kind)
    hits = count_hits(tier.scored(kind))
    misses = count_misses(tier.scored(kind))
    verdict = rule.verdict(hits, misses)
    lacking = rule.lacking(hits, misses) if verdict == INCONCLUSIVE else 0
    return _Count(verdict, lacking, progress=hits + misses)


def _count_conversations(tier: Tier, kind: Kind) -> _Count:
    rule = tier.rule(kind)
    whole = _whole_conversations(tier.scored(kind), tier.profile.workload.history_turns)
    misses = count_misses(tier.scored(kind))
    progress = whole + misses
    if rule.fails(misses):
        return _Count(FAIL, lacking=0, progress=progress)
    if whole >= rule.turns[misses]:
        return _Count(PASS, lacking=0, progress=progress)
    return _Count(INCONCLUSIVE, lacking=rule.turns[misses] - whole, progress=progress)


def _whole_conversations(turns: Sequence[ScoredTurn], length: int) -> int:
    """Count the conversations in which every turn was sound. Only the last answer has to run to full length."""
    whole = 0
    sound_so_far = 0
    for turn in turns:
        position = turn.sample.history_turn
        is_short_early_answer = position < length and turn.only_flaw_is(Flaw.SHORT_OUTPUT)
        is_sound = turn.hit or is_short_early_answer
        starts_or_continues = position in (1, sound_so_far + 1)
        sound_so_far = position if is_sound and starts_or_continues else 0
        if sound_so_far == length:
            whole += 1
    return whole


def _commonest_exclusion(turns: Sequence[ScoredTurn]) -> str:
    """Return a sentence on why most of the excluded turns did not count, or nothing if none was excluded."""
    reasons = Counter(turn.excluded_because.words for turn in turns if turn.excluded_because and not turn.missed)
    if not reasons:
        return ""
    [(words, times)] = reasons.most_common(1)
    return f"{times} did not count: {words}."


def _slowest(late: Sequence[ScoredTurn], figure: TimeFigure) -> str:
    worst = max(late, key=lambda turn: turn.figures[figure] or 0)
    took = format_ms(worst.figures[figure] or 0)
    return f"over {took}" if worst.is_lower_bound(figure) else f"up to {took}"
