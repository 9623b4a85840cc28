"""The gate `warm_state`: the stable context is reused, and a change to it is seen."""

from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.run_pb2 import Step
from ctxcert_aggregator.judge.evidence import (
    FAIL,
    INCONCLUSIVE,
    PASS,
    Check,
    Climb,
    Evidence,
    Need,
    disturbance,
)
from ctxcert_aggregator.judge.turns import cold_prefill_ms, completed, reused_share, stable_reused

# Once can be another client's request slipping in between two of ours. That turn is no hit either.
_LOSSES_TO_FAIL = 2
_FACTS_TO_TRY = 3


def reuse(evidence: Evidence, tier: int) -> Check:
    cold_rate = cold_prefill_ms(evidence.at(tier))
    turns = evidence.at(tier, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY)
    found = [(turn, stable_reused(turn, cold_rate)) for turn in turns if completed(turn) and not disturbance(turn)]
    lost = [turn for turn, reused in found if reused is False]
    kept = [turn for turn, reused in found if reused]
    if len(lost) >= _LOSSES_TO_FAIL:
        return Check("warm_state", FAIL, _loss_sentence(lost, len(found), cold_rate), Climb.WARM)
    if not kept:
        return Check("warm_state", INCONCLUSIVE, "No turn showed whether the stable context is reused.", Climb.WARM)
    how = "by the backend's counter" if kept[-1].HasField("reused_tokens") else "as inferred from timing"
    sentence = f"{len(kept)} of {len(found)} warm and history turns reused the stable context, {how}."
    return Check("warm_state", PASS, sentence, Climb.WARM)


def _loss_sentence(lost: list[pb.Sample], count: int, cold_rate: float | None) -> str:
    last = lost[-1]
    if last.HasField("reused_tokens"):
        figure = f"reused {last.reused_tokens} of {last.stable_tokens} stable tokens, under {reused_share(last):.0%}"
    else:
        cold_ms = format_ms((cold_rate or 0) * last.sent_tokens)
        figure = f"took {format_ms(last.prefill_ms)} to prefill against {cold_ms} cold (inferred from timing)"
    if all(turn.history_turn > 1 for turn in lost):
        advice = "reuse ends once the conversation has an answer in it, so check the chat template and cache type"
    else:
        advice = "turn the backend's prompt cache on, and keep anything that changes out of the chain's start"
    kind = label(pb.TurnKind, last.kind)
    return f"{len(lost)} of {count} turns computed the stable context again: a {kind} turn {figure}; {advice}."


def edit(evidence: Evidence, tier: int) -> Check:
    turns = [turn for turn in evidence.at(tier, pb.TURN_KIND_EDIT) if completed(turn)]
    after = [turn.probe for turn in turns if turn.probe.HasField("replaced")]
    if stale := next((probe for probe in after if measured(probe, "answered") == probe.replaced), None):
        sentence = (
            f"After a fact was changed from {stale.replaced} to {stale.expected}, the answer was still "
            f"{stale.replaced}; a cache is serving stale state, so turn off any fuzzy or response caching."
        )
        return Check("warm_state", FAIL, sentence, Climb.WARM)
    if any(measured(probe, "answered") == probe.expected for probe in after):
        return Check("warm_state", PASS, "A fact that was changed was answered with its new value.", Climb.WARM)
    # Asking the same again would get the same answer, so each try takes another document. The probes' last is cached.
    probed = [turn.probe.document for turn in evidence.at(tier, pb.TURN_KIND_PROBE)]
    document = max([0, *probed[-1:], *(turn.probe.document + 1 for turn in turns)])
    need = Need(Step(kind=pb.TURN_KIND_EDIT, count=_FACTS_TO_TRY, document=document))
    sentence = "The model read no fact rightly both before and after it was changed, so staleness is untested."
    return Check("warm_state", INCONCLUSIVE, sentence, Climb.WARM, need)
