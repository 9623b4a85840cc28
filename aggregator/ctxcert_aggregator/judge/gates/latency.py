"""The gates `first_output`, `decode` and `turn`. A turn that misses any one budget is a miss."""

import math
from collections import Counter
from collections.abc import Sequence

from ctxcert.messages import label
from ctxcert.text.units import format_ms
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Percentiles, Verdict
from ctxcert.v1.run_pb2 import Step
from ctxcert_aggregator.judge.counting import Rule
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Check, Climb, Need
from ctxcert_aggregator.judge.turns import SHORT_OUTPUT, Scored, limits

_HISTORY_MISSES_TO_FAIL = 2
_FIGURES = {"first_output": "first output", "decode": "time per token", "turn": "turn time"}
_ADVICE = {
    "first_output": "try a smaller model, a larger prefill batch or a looser profile",
    "decode": "try a smaller model or quantization, or a looser profile",
    "turn": "try fewer output tokens, a smaller model or a looser profile",
}


def tally(turns: Sequence[Scored]) -> tuple[int, int]:
    return sum(turn.hit for turn in turns), sum(bool(turn.missed) for turn in turns)


def percentiles(values: Sequence[float], lower_bounds: int = 0) -> Percentiles:
    if not values:
        return Percentiles()
    ordered = sorted(values)
    p50, p90, p95 = (ordered[math.ceil(rank * len(ordered) / 100) - 1] for rank in (50, 90, 95))
    return Percentiles(p50=p50, p90=p90, p95=p95, count=len(ordered), lower_bounds=lower_bounds)


def spread(turns: Sequence[Scored], gate: str) -> Percentiles:
    """Over hits and misses. Other turns would flatter the figure: they were short, or not truly cold."""
    counted = [turn for turn in turns if (turn.hit or turn.missed) and turn.figures[gate] is not None]
    values = [turn.figures[gate] or 0 for turn in counted]
    return percentiles(values, sum(_is_lower_bound(turn, gate) for turn in counted))


def repeated_turns(profile: Profile, kind: pb.TurnKind.ValueType, turns: list[Scored], rule: Rule) -> list[Check]:
    hits, misses = tally(turns)
    verdict = rule.verdict(hits, misses)
    lacking = rule.lacking(hits, misses) if verdict == INCONCLUSIVE else 0
    return _checks(profile, kind, turns, verdict, Step(kind=kind, count=lacking, evidence_before=hits + misses))


def history(profile: Profile, turns: list[Scored], conversations: int) -> list[Check]:
    """It passes on so many whole conversations without a miss. Only their last turns must run to full length."""
    length, streak, whole = profile.workload.history_turns, 0, 0
    for turn in turns:
        position = turn.sample.history_turn
        sound = turn.hit or (not turn.missed and turn.flaw == SHORT_OUTPUT and position < length)
        streak = position if sound and position in (1, streak + 1) else 0
        whole += streak == length
    misses = tally(turns)[1]
    verdict = FAIL if misses >= _HISTORY_MISSES_TO_FAIL else PASS if whole >= conversations else INCONCLUSIVE
    step = Step(kind=pb.TURN_KIND_HISTORY, count=max(1, conversations - whole), evidence_before=whole + misses)
    return _checks(profile, pb.TURN_KIND_HISTORY, turns, verdict, step)


def _checks(
    profile: Profile, kind: pb.TurnKind.ValueType, turns: list[Scored], verdict: Verdict.ValueType, step: Step
) -> list[Check]:
    name, allowed = label(pb.TurnKind, kind), limits(profile, kind)
    climb = Climb.COLD if kind == pb.TURN_KIND_COLD else Climb.WARM
    count = sum(tally(turns))
    if verdict == INCONCLUSIVE:
        flaws = Counter(turn.flaw for turn in turns if turn.flaw and not turn.missed)
        why = "".join(f" {times} did not count: {flaw}." for flaw, times in flaws.most_common(1))
        return [Check("turn", verdict, f"Too few {name} turns to judge ({count}).{why}", climb, Need(step))]
    checks = []
    for gate, limit in allowed.items():
        late = [turn for turn in turns if gate in turn.missed]
        if verdict == PASS:
            sentence = (
                f"p95 {name} {_FIGURES[gate]} was {format_ms(spread(turns, gate).p95)} against a budget of "
                f"{format_ms(limit)}; {len(late)} of {count} turns missed it."
            )
            checks.append(Check(gate, PASS, sentence, climb))
        elif late:
            worst = max(late, key=lambda turn: turn.figures[gate] or 0)
            took = ("over " if _is_lower_bound(worst, gate) else "up to ") + format_ms(worst.figures[gate] or 0)
            sentence = (
                f"{name.capitalize()} {_FIGURES[gate]} was {took} against a budget of {format_ms(limit)} "
                f"in {len(late)} of {count} turns; {_ADVICE[gate]}."
            )
            checks.append(Check(gate, FAIL, sentence, climb))
    return checks


def _is_lower_bound(turn: Scored, gate: str) -> bool:
    unseen = gate == "turn" or (gate == "first_output" and not turn.sample.HasField("first_output_ms"))
    return turn.sample.ending == pb.ENDING_CANCELLED and unseen
