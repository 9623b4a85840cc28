"""The gate `warm_state`: the model stays loaded, the stable context is reused, and a change to it is seen."""

import statistics
from collections.abc import Sequence

from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import ENDING_CANCELLED, PROBE_KIND_LOOKUP, Sample, TurnKind
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Climb
from ctxcert_aggregator.judge.figures.credit import PassOnCredit
from ctxcert_aggregator.judge.samples.cache_shape import (
    LOSSES_TO_FAIL,
    Sizes,
    failing_losses,
    proof_by_basis,
    proof_of_bound,
    sizes_seen,
)
from ctxcert_aggregator.judge.samples.prefill import COLD_TURNS_TO_COMPARE, WARM_TURNS_TO_COMPARE, PrefillCost
from ctxcert_aggregator.judge.samples.reloads import LOADS_THAT_RECUR, how_to_keep_loaded, reloaded
from ctxcert_aggregator.judge.samples.reuse import MOST_LOST_TOKENS, CacheUse, Loss, Standing, cache_use
from ctxcert_aggregator.judge.samples.scoring import count_hits, count_misses
from ctxcert_aggregator.judge.samples.turns import completed
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import BESIDE_COLD, COLD, EDIT, HISTORY, PROBE, WARM, Kind
from ctxcert_aggregator.policy.profiles import checks_quality, is_agent

_FACTS_TO_TRY = 3
_SHORT_PROBES_FOR_THE_CACHE = 4
_CACHE_ADVICE = "turn the backend's prompt cache on, and keep anything that changes out of the chain's start"


def stays_loaded(tier: Tier) -> Finding | None:
    """Check that warm turns find the model loaded. A load empties the cache, whatever the cache's settings."""
    loads = reloaded(tier.samples())
    if not loads:
        return None
    turns = [turn for turn in tier.samples(WARM, HISTORY) if not turn.disturbance]
    waited = reloaded(turns)
    if len(loads) >= LOADS_THAT_RECUR:
        # A cancelled turn reports no load, but the turns around it do.
        waited += [turn for turn in turns if turn.ending == ENDING_CANCELLED and _follows_one_of(loads, turn)]
    if len(waited) < LOADS_THAT_RECUR:
        return None
    load = format_ms(statistics.median(turn.load_ms for turn in loads))
    sentence = (
        f"The model is unloaded between turns: {len(waited)} of {len(turns)} warm and history turns had to wait for a "
        f"load of about {load}, which also empties the cache; {how_to_keep_loaded(tier.cell)}."
    )
    return Finding(FAIL, sentence)


def _follows_one_of(earlier: Sequence[Sample], turn: Sample) -> bool:
    return any(sample.run_id == turn.run_id and sample.index + 1 == turn.index for sample in earlier)


def reuse(tier: Tier) -> Finding | None:
    """Check that the timed turns which should reuse the stable context did so."""
    if is_agent(tier.profile):
        return None  # what its session does not reuse is part of its times, and the record names the cause
    if stays_loaded(tier):
        return None  # that is the cause, and advice on the cache would mislead
    cache = cache_use(tier.evidence, tier.tokens)
    losses = cache.losses(WARM, HISTORY, *BESIDE_COLD)
    if lost := failing_losses(cache, losses):
        return Finding(FAIL, f"{_what_was_lost(cache, lost, len(losses))}; {_advice(lost)}.")
    kept = [loss for loss in losses if cache.standing(loss) != Standing.LOST]
    if not kept:
        return Finding(INCONCLUSIVE, "No turn showed whether the stable context is reused.")
    how = "by the backend's counter" if kept[-1].counted else "as inferred from timing"
    reused = f"{len(kept)} of {len(losses)} warm and history turns reused the stable context, {how}."
    doubtful = [loss for loss in kept if not loss.is_small]
    if not doubtful:
        return Finding(PASS, reused)

    sizes = sizes_seen(tier.evidence, tier.tokens)
    if proof := proof_of_bound(sizes, tier.tokens) or proof_by_basis(tier.evidence, sizes, tier.tokens):
        typical = statistics.median(loss.least for loss in doubtful)
        sentence = (
            f"{len(kept) - len(doubtful)} of {len(losses)} warm and history turns reused the stable context, and "
            f"{len(doubtful)} computed about {typical:.0f} tokens of it again, {how}. That loss is part of their "
            f"times, and does not grow with the context: {proof}."
        )
        return Finding(PASS, sentence)
    return _unproven(tier, cache, sizes, doubtful, _what_was_lost(cache, doubtful, len(losses)))


def _unproven(tier: Tier, cache: CacheUse, sizes: Sizes, doubtful: Sequence[Loss], seen: str) -> Finding:
    """Judge a loss that nothing yet shows to be one block or batch."""
    if sizes.failed_tier:
        larger = format_tokens(sizes.failed_tier)
        return Finding(FAIL, f"{seen}. That is no block or checkpoint, since {larger} lost more; {_advice(doubtful)}.")
    if tier.evidence.may_climb and tier.tokens < tier.profile.tiers[-1]:
        return PassOnCredit(PASS, f"{seen}. A larger tier has to show that this is one block or batch.")

    unknown = f"{seen}. It is not known whether that is one block or a share of every context; add a larger tier."
    if len(doubtful) < LOSSES_TO_FAIL:
        return Finding(INCONCLUSIVE, unknown)
    if cache.cost and not doubtful[-1].counted:
        if need := _need_for_timing(tier, cache.cost, doubtful):
            return Finding(INCONCLUSIVE, f"{seen}. Too few turns were timed to tell that from noise.", need)
        if not cache.cost.buffering_checked:
            return Finding(INCONCLUSIVE, unknown)
    if all(loss.is_nearly_all for loss in sizes.warm):
        return Finding(FAIL, f"{seen}; {_advice(doubtful)}.{_if_blocks(tier)}")
    if not any(loss.turn.short_context for loss in sizes.others):
        return Finding(INCONCLUSIVE, unknown, _need_for_short_context(tier))
    return Finding(FAIL, f"{seen}, and smaller contexts lost no larger a share; give the prompt cache more room.")


def _need_for_timing(tier: Tier, cost: PrefillCost, doubtful: Sequence[Loss]) -> Need | None:
    """Return the turns that would show whether warm turns are quicker than cold ones, unless they plainly are not."""
    if not cost.is_mostly_fixed and all(loss.is_nearly_all for loss in doubtful):
        return None
    if cost.cold_turns < COLD_TURNS_TO_COMPARE and Climb.COLD in tier.strictness:
        return _more_turns(tier, COLD, have=cost.cold_turns, want=COLD_TURNS_TO_COMPARE)
    if cost.warm_turns < WARM_TURNS_TO_COMPARE:
        return _more_turns(tier, WARM, have=cost.warm_turns, want=WARM_TURNS_TO_COMPARE)
    return None


def _more_turns(tier: Tier, kind: Kind, have: int, want: int) -> Need:
    """Return a need for more turns. A run makes progress only if its turns both count and can be timed."""
    turns = tier.scored(kind)
    progress = min(have, count_hits(turns) + count_misses(turns))
    return Need(Step(kind=kind, count=want - have, evidence_before=progress))


def _need_for_short_context(tier: Tier) -> Need | None:
    """Return a few turns on a small context, unless the gate `quality` is going to ask for them."""
    if checks_quality(tier.profile):
        return None
    step = Step(kind=PROBE, count=_SHORT_PROBES_FOR_THE_CACHE, probe_kinds=[PROBE_KIND_LOOKUP])
    return Need(step, short_context=True)


def _what_was_lost(cache: CacheUse, lost: Sequence[Loss], count: int) -> str:
    last = lost[-1].turn
    if lost[-1].counted or cache.cost is None:
        figure = f"reused {last.reused_tokens} of {last.stable_tokens} stable tokens"
    else:
        cold = format_ms(cache.cost.cold_ms * last.sent_tokens / cache.cost.cold_tokens)
        figure = f"took {format_ms(last.prefill_ms)} to prefill against {cold} cold (inferred from timing)"
    kind = label(TurnKind, last.kind)
    return f"{len(lost)} of {count} turns computed the stable context again: a {kind} turn {figure}"


def _advice(lost: Sequence[Loss]) -> str:
    if lost[-1].turn.HasField("company") and any(loss.is_nearly_all and loss.turn.history_turn <= 1 for loss in lost):
        return "check that the prompt cache is on, and has room for the context of every user"
    if all(loss.turn.history_turn > 1 for loss in lost):
        return "reuse ends once the conversation has an answer in it, so check the chat template and cache type"
    if lost[-1].counted and not any(loss.is_nearly_all for loss in lost):
        return "give the prompt cache more room, or make its blocks or batches smaller"
    return _CACHE_ADVICE


def _if_blocks(tier: Tier) -> str:
    if tier.tokens > MOST_LOST_TOKENS:
        return ""
    return " A cache of whole blocks or checkpoints may keep nothing of so small a context; a larger tier would tell."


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
    sentence = (
        "The model found no fact both before and after it was changed, so an outdated cache would not have shown."
    )
    return Finding(INCONCLUSIVE, sentence, need)


def _next_document(tier: Tier, edits: Sequence[Sample]) -> int:
    """Return the document for the next edit: the one that the probes left in the cache, unless it has been tried.

    Asking the same again would get the same answer.
    """
    probes = tier.samples(PROBE)
    cached = probes[-1].probe.document if probes else 0
    first_untried = max((turn.probe.document + 1 for turn in edits), default=0)
    return max(cached, first_untried)
