"""The gate `stability`: no errors, no leak and no runaway latency.

It is also tried in mid-run, so it fails only on what later turns cannot explain. Until then it asks for more.
"""

from collections.abc import Sequence

from ctxcert.text.times import format_moment
from ctxcert.text.units import format_bytes, format_ms
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.figures.tally import need_more
from ctxcert_aggregator.judge.maths.slowdown import current_slowdown, usual_ms
from ctxcert_aggregator.judge.samples.device_checks import device_fault
from ctxcert_aggregator.judge.samples.earlier_errors import (
    CLEAN_TURNS_FOR_AN_ERROR,
    clean_turns_needed,
    clean_turns_since,
)
from ctxcert_aggregator.judge.samples.incidents import Cause, Incident, clean_turns, incidents
from ctxcert_aggregator.judge.samples.memory_growth import CACHE_BYTES, CHECKPOINT_TURNS, MemoryGrowth, memory_growth
from ctxcert_aggregator.judge.samples.turns import FULL_OUTPUT, completed, undisturbed
from ctxcert_aggregator.judge.samples.waves import of_first_user, slowest_of_each_wave
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import COLD, NEW_SESSION, WARM
from ctxcert_aggregator.policy.profiles import least_load_s

_RUNAWAY = 3  # times the usual
_THREAT = 1.5  # times the usual, which fails only near the budget
_NOISE_MS = 250  # contenox delivers output on a 200 ms poll
_LOADS_TO_LAST = 1.5  # a slowdown may be a burst until it has outlasted `least_load_s` by half
_FULL_SHARE = 0.95
_FILLING_SHARE = 0.1
_MORE_WARM_TURNS = 20
_MOST_WARM_TURNS = 1500
_MOST_LOADS = 3  # quick turns may pass that count just to fill `least_load_s`
_MOST_COLD_TURNS = 24


def check(tier: Tier) -> Finding:
    """Judge all that no budget has a part in. A failure goes first, and then whatever needs more turns."""
    everywhere = tier.remembered_for_all("incidents", lambda: incidents(tier.evidence.samples))
    here = [incident for incident in everywhere if incident.tier in (0, tier.tokens)]
    findings = [
        _failed_turn(here),
        _faulty_device(tier),
        _went_away(tier, here),
        tier.remembered("leak", lambda: _leak(tier)),
        _runaway(tier),
        _earlier_errors(tier),
    ]
    if worst := _worst(findings):
        return worst
    count = sum(1 for sample in tier.samples() if completed(sample))
    if not count:
        return Finding(INCONCLUSIVE, "No turn was completed.")
    return Finding(PASS, _why_passed(tier, here, count))


def threat_to_budget(tier: Tier) -> Finding | None:
    """Judge a slowdown of the warm turns that would pass their budget if it happened once more."""
    turns = _like_turns(tier)
    budget = tier.profile.warm
    findings = [
        _threat(tier, "turn time", [turn.turn_ms for turn in turns], budget.turn_ms),
        _threat(tier, "first output", [turn.first_output_ms for turn in turns], budget.first_output_ms),
    ]
    return _worst(findings)


def _worst(findings: Sequence[Finding | None]) -> Finding | None:
    for verdict in (FAIL, INCONCLUSIVE):
        for finding in findings:
            if finding and finding.verdict == verdict:
                return finding
    return None


def _why_passed(tier: Tier, here: Sequence[Incident], count: int) -> str:
    sentences = [f"{count} turns ended without an error, and neither the times nor the memory kept growing."]
    if any(incident.cause == Cause.WENT_AWAY for incident in here):
        sentences.append("The backend went away once, which is counted as a restart.")
    earlier = sum(errors.count for errors in tier.evidence.earlier_errors if errors.tier_tokens <= tier.tokens)
    if earlier:
        sentences.append(f"Clean turns have outweighed the cell's earlier errors ({earlier}).")
    return " ".join(sentences)


def _watch(tier: Tier, sentence: str) -> Finding:
    """Return a finding that asks for more warm turns, unless there have been too many."""
    turns = slowest_of_each_wave(tier.samples(WARM))
    busy_s = sum(turn.turn_ms for turn in turns) / 1000
    if len(turns) >= _MOST_WARM_TURNS and busy_s >= _MOST_LOADS * least_load_s(tier.profile):
        return Finding(INCONCLUSIVE, sentence)
    return Finding(INCONCLUSIVE, sentence, need_more(tier, WARM, _MORE_WARM_TURNS))


# Errors


def _failed_turn(here: Sequence[Incident]) -> Finding | None:
    """Fail for an error or a hang. Running out of memory at a tier is left to the gate `fit`."""
    for incident in here:
        is_short_of_memory = incident.cause == Cause.OUT_OF_MEMORY and incident.sample.short_context
        if incident.cause in (Cause.FAILED, Cause.HUNG) or is_short_of_memory:
            return Finding(FAIL, f"{incident.sentence} No turn may fail; see the backend's log.")
    return None


def _faulty_device(tier: Tier) -> Finding | None:
    here = tier.remembered("device fault", lambda: device_fault(tier.samples()))
    at_short_context = tier.remembered_for_all("short device fault", lambda: device_fault(tier.evidence.short_context))
    sentence = here or at_short_context
    return Finding(FAIL, sentence) if sentence else None


def _went_away(tier: Tier, here: Sequence[Incident]) -> Finding | None:
    """Take the first time that the backend goes away for a restart, and have the tier tried again. A second fails."""
    seen_at = {errors.tier_tokens for errors in tier.evidence.earlier_errors if errors.went_away_lately}
    away = [incident for incident in here if incident.cause == Cause.WENT_AWAY]
    for incident in away:
        if incident.tier in seen_at:
            return Finding(FAIL, f"{incident.sentence} It had gone away there before; see the backend's log.")
        seen_at.add(incident.tier)
    return _worst([_tried_again(tier, incident) for incident in away])


def _tried_again(tier: Tier, incident: Incident) -> Finding | None:
    """Ask for the turns that show a restart to have been one. A crash that comes back soon must not be certified."""
    later = tier.evidence.samples[incident.position + 1 :]
    sentence = f"{incident.sentence} Once may be a restart, but too few turns have been served since."
    sessions = [sample for sample in later if sample.kind == NEW_SESSION]
    if incident.sample.kind == NEW_SESSION and not clean_turns(sessions, incident.tier):
        # No other gate would ask for this kind again.
        step = Step(kind=NEW_SESSION, count=1, evidence_before=len(tier.samples(NEW_SESSION)))
        return Finding(INCONCLUSIVE, sentence, Need(step))
    is_confirming = any(tier.confirms(climb) for climb in CLIMBS)
    needed = CLEAN_TURNS_FOR_AN_ERROR if is_confirming else 1
    lacking = needed - clean_turns(later, incident.tier)
    if lacking > 0:
        return Finding(INCONCLUSIVE, sentence, need_more(tier, WARM, lacking))
    return None


def _earlier_errors(tier: Tier) -> Finding | None:
    """Ask for the clean turns that outweigh the cell's errors in other series, at this tier or a lower one."""
    for errors in tier.evidence.earlier_errors:
        if errors.tier_tokens > tier.tokens:
            continue
        needed = clean_turns_needed(errors)
        clean = clean_turns_since(errors, tier.evidence)
        if clean < needed:
            sentence = (
                f"It takes {needed} clean turns to outweigh the cell's earlier errors ({errors.count}), and there "
                f"have been {clean}. The last was at {format_moment(errors.last_at)}. {errors.last}"
            )
            return Finding(INCONCLUSIVE, sentence, need_more(tier, WARM, needed - clean))
    return None


# Memory


def _leak(tier: Tier) -> Finding | None:
    growth = memory_growth(of_first_user(tier.samples()))
    if growth is None or growth.end <= growth.start:
        return None
    grew = (
        f"The backend's memory grew from {format_bytes(growth.start)} to {format_bytes(growth.end)} "
        f"over {growth.turns} similar turns"
    )
    advice = "lower the limits of its caches, or try another version of it"
    total = physics.memory_bytes(tier.cell)
    if total and growth.end >= _FULL_SHARE * total and growth.end - growth.start >= _FILLING_SHARE * total:
        return Finding(FAIL, f"{grew}, which nearly fills the {format_bytes(total)} available; {advice}.")
    if growth.beyond_checkpoints > CACHE_BYTES:
        return Finding(FAIL, f"{grew}, and the limit for a cache is {format_bytes(CACHE_BYTES)}; {advice}.")
    if growth.leaks_on_one_context:
        return Finding(FAIL, f"{grew}, and kept growing after {CHECKPOINT_TURNS} turns on one context; {advice}.")
    if growth.may_leak_on_one_context:
        return _watch(tier, f"{grew}, and has not stopped growing yet.")
    if total and _heads_for(growth, _FULL_SHARE * total):
        need = need_more(tier, COLD, 1) if len(tier.scored(COLD)) < _MOST_COLD_TURNS else None
        return Finding(INCONCLUSIVE, f"{grew}, and still grows with each new context; {advice}.", need)
    return None


def _heads_for(growth: MemoryGrowth, limit: float) -> bool:
    """Return whether memory still grows with each context, and would reach a limit by growing as much again."""
    gained = growth.end - growth.start
    return gained >= growth.material and growth.grew_with_last_contexts and growth.end + gained >= limit


# Time


def _like_turns(tier: Tier) -> list[Sample]:
    """Return the warm turns whose times can be compared: those of full length that nothing disturbed."""

    def like_turns() -> list[Sample]:
        return list(filter(_is_whole, undisturbed(slowest_of_each_wave(tier.samples(WARM)))))

    return tier.remembered("like turns", like_turns)


def _is_whole(turn: Sample) -> bool:
    return turn.HasField("first_output_ms") and turn.completion_tokens >= FULL_OUTPUT * turn.output_cap_tokens


def _runaway(tier: Tier) -> Finding | None:
    times_ms = [turn.turn_ms for turn in _like_turns(tier)]
    usual = usual_ms(times_ms)
    if usual is None:
        return None
    limit_ms = max(_RUNAWAY * usual, usual + _NOISE_MS)
    return _slowed(tier, "turn time", times_ms, usual, limit_ms, f"the limit is {_RUNAWAY} times the usual time")


def _threat(tier: Tier, name: str, times_ms: Sequence[float], budget_ms: float) -> Finding | None:
    usual = usual_ms(times_ms)
    if usual is None:
        return None
    limit_ms = max(_THREAT * usual, usual + _NOISE_MS, (usual + budget_ms) / 2)
    why = f"the same rise again would exceed the budget of {format_ms(budget_ms)}"
    return _slowed(tier, name, times_ms, usual, limit_ms, why)


def _slowed(
    tier: Tier, name: str, times_ms: Sequence[float], usual: float, limit_ms: float, why: str
) -> Finding | None:
    slowdown = current_slowdown(times_ms, limit_ms)
    if slowdown is None:
        return None
    rose = (
        f"Warm {name} rose from {format_ms(usual)} to {format_ms(slowdown.median_ms)} "
        f"for the last {len(slowdown.times_ms)} turns"
    )
    if slowdown.has_lasted(_LOADS_TO_LAST * least_load_s(tier.profile) * 1000):
        return Finding(FAIL, f"{rose}, and {why}; check cooling, swap and the backend's cache.")
    return _watch(tier, f"{rose}, which may only be temporary.")
