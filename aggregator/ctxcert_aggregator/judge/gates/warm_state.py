"""The gate `warm_state`: the stable context is reused, and a change to it is seen."""

from collections.abc import Sequence

from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Sample, TurnKind
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import EDIT, PROBE, TIMED, TURN_KINDS, Kind
from ctxcert_aggregator.judge.turns import cold_prefill_ms, completed, stable_reused, undisturbed
from ctxcert_aggregator.policy.profiles import checks_quality

# Once can be another client's request slipping in between two of ours. That turn is no hit either.
_LOSSES_TO_FAIL = 2
_FACTS_TO_TRY = 3


def reuse(tier: Tier) -> Finding:
    """Check that the timed turns which should reuse the stable context did so."""
    cold_rate = cold_prefill_ms(tier.samples())
    must_reuse = _kinds_that_must_reuse(tier.profile)
    turns = undisturbed(tier.samples(*must_reuse))
    kept = []
    lost = []
    for turn in turns:
        reused = stable_reused(turn, cold_rate)
        if reused:
            kept.append(turn)
        elif reused is not None:
            lost.append(turn)
    if len(lost) >= _LOSSES_TO_FAIL:
        return Finding(FAIL, _loss_sentence(lost, len(turns), cold_rate))
    if not kept:
        return Finding(INCONCLUSIVE, "No turn showed whether the stable context is reused.")
    kinds = " and ".join(label(TurnKind, kind) for kind in must_reuse)
    how = "by the backend's counter" if kept[-1].HasField("reused_tokens") else "as inferred from timing"
    return Finding(PASS, f"{len(kept)} of {len(turns)} {kinds} turns reused the stable context, {how}.")


def _kinds_that_must_reuse(profile: Profile) -> list[Kind]:
    assigned = [kind for kind in TIMED if TURN_KINDS[kind].is_assigned(profile)]
    return [kind for kind in assigned if not TIMED[kind].starts_cold]


def _loss_sentence(lost: Sequence[Sample], count: int, cold_rate: float | None) -> str:
    last = lost[-1]
    if last.HasField("reused_tokens"):
        least_share = TURN_KINDS[last.kind].reused_share
        figure = f"reused {last.reused_tokens} of {last.stable_tokens} stable tokens, under {least_share:.0%}"
    else:
        cold_ms = format_ms((cold_rate or 0) * last.sent_tokens)
        figure = f"took {format_ms(last.prefill_ms)} to prefill against {cold_ms} cold (inferred from timing)"
    if all(turn.history_turn > 1 for turn in lost):
        advice = "reuse ends once the conversation has an answer in it, so check the chat template and cache type"
    else:
        advice = "turn the backend's prompt cache on, and keep anything that changes out of the chain's start"
    kind = label(TurnKind, last.kind)
    return f"{len(lost)} of {count} turns computed the stable context again: a {kind} turn {figure}; {advice}."


def edit(tier: Tier) -> Finding | None:
    """Check that a fact which was changed is answered with its new value. It takes a model that can answer probes."""
    if not checks_quality(tier.profile):
        return None
    turns = [turn for turn in tier.samples(EDIT) if completed(turn)]
    after_edit = [turn.probe for turn in turns if turn.probe.HasField("replaced")]
    for probe in after_edit:
        if measured(probe, "answered") == probe.replaced:
            sentence = (
                f"After a fact was changed from {probe.replaced} to {probe.expected}, the answer was still "
                f"{probe.replaced}; a cache is serving stale state, so turn off any fuzzy or response caching."
            )
            return Finding(FAIL, sentence)
    if any(measured(probe, "answered") == probe.expected for probe in after_edit):
        return Finding(PASS, "A fact that was changed was answered with its new value.")
    need = Need(Step(kind=EDIT, count=_FACTS_TO_TRY, document=_next_document(tier, turns)))
    sentence = "The model read no fact rightly both before and after it was changed, so staleness is untested."
    return Finding(INCONCLUSIVE, sentence, need)


def _next_document(tier: Tier, edits: Sequence[Sample]) -> int:
    """Return the document for the next edit: the one that the probes left in the cache, unless it has been tried.

    Asking the same again would get the same answer.
    """
    probes = tier.samples(PROBE)
    cached = probes[-1].probe.document if probes else 0
    first_untried = max((turn.probe.document + 1 for turn in edits), default=0)
    return max(cached, first_untried)
