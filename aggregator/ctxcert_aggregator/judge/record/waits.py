"""What a person waits for at the claimed tier, from the extra runs. None of it passes or fails anything."""

from ctxcert.answers.lifecycle import claim_of
from ctxcert.messages import measured
from ctxcert.text.units import format_tokens
from ctxcert.tiers import tolerance_tokens
from ctxcert.traits import traits_of
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Record, Wait, Waits
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.climb.extras import tries, turns_of
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.samples.reuse import Standing, cache_use
from ctxcert_aggregator.judge.samples.turns import disturbance
from ctxcert_aggregator.judge.turn_kinds import AFTER_PAUSE, NEW_TEXT, Kind
from ctxcert_aggregator.policy.profiles import has_several_users

_NOT_TAKEN = "the agent is too old for it, or it could not be taken right after the ladder"


def waits(record: Record, evidence: Evidence) -> Waits | None:
    """Return the waits of a record that has its claim, or None if it can have none."""
    tier = claim_of(record)
    if not tier:
        return None
    if evidence.level != LEVEL_FULL:
        if not evidence.profile.pause_s:
            return None
        return Waits(tier_tokens=tier, gaps=["The wait after a pause is timed only at level full."])
    if has_several_users(evidence.profile):
        return Waits(tier_tokens=tier, gaps=["First output by new text is timed only with one user."])
    result = Waits(tier_tokens=tier)
    points, problems = _timed(evidence, tier, NEW_TEXT)
    result.new_text.extend(points)
    state = "is incomplete" if points else "was not timed"
    result.gaps.extend(f"First output by new text {state}: {problem}." for problem in problems)
    if evidence.profile.pause_s:
        points, problems = _timed(evidence, tier, AFTER_PAUSE)
        if points:
            result.after_pause.CopyFrom(points[0])
        else:
            result.gaps.extend(f"The wait after a pause was not timed: {problem}." for problem in problems)
    return result


def _timed(evidence: Evidence, tier: int, kind: Kind) -> tuple[list[Wait], list[str]]:
    """Return the waits of the last run of a kind, and why any are missing."""
    runs = tries(evidence, tier, kind)
    if not runs:
        return [], ["the time ran out" if evidence.out_of_time else _NOT_TAKEN]
    last = runs[-1]
    points = []
    problems = []
    for turn in turns_of(evidence, last, kind):
        if flaw := _flaw(turn, evidence):
            size = turn.planned_new_tokens if kind == NEW_TEXT else turn.new_tokens
            problems.append(f"with {format_tokens(size)} new tokens, {flaw}")
        else:
            points.append(_wait(turn, evidence))
    if last.error:
        problems.append(last.error.message.rstrip("."))
    elif last.cut_short or not (points or problems):
        problems.append("its run was stopped")
    return points, problems


def _flaw(turn: Sample, evidence: Evidence) -> str | None:
    """Return why a turn's time does not show the wait at its tier."""
    if not turn.HasField("first_output_ms"):
        return "no output came"
    # The prompt is as large as that of a timed turn, and only the output cap is shorter.
    filled_tokens = turn.prompt_tokens + evidence.profile.workload.output_tokens
    if filled_tokens < turn.tier_tokens - tolerance_tokens(turn.tier_tokens):
        return f"the backend counted a prompt of only {turn.prompt_tokens} tokens"
    if turn.kind == AFTER_PAUSE and turn.paused_s < evidence.profile.pause_s:
        return "the agent did not wait out the pause"
    return disturbance(turn)


def _wait(turn: Sample, evidence: Evidence) -> Wait:
    unloaded = _was_unloaded(turn, evidence) if turn.kind == AFTER_PAUSE else None
    reused = _reused_stable_context(turn, evidence)
    is_counted = turn.HasField("reused_tokens")
    by_timing = reused is not None and not is_counted
    if unloaded and reused is None:
        reused = False
    wait = Wait(
        new_tokens=turn.planned_new_tokens if turn.kind == NEW_TEXT else turn.new_tokens,
        first_output_ms=turn.first_output_ms,
        prompt_tokens=turn.prompt_tokens,
        stable_reused=reused,
        inferred_from_timing=by_timing,
        pause_s=measured(turn, "paused_s"),
        unloaded=unloaded,
        load_ms=measured(turn, "load_ms"),
    )
    if is_counted:
        wait.reused_tokens = turn.reused_tokens
    return wait


def _was_unloaded(turn: Sample, evidence: Evidence) -> bool | None:
    """Return whether the pause unloaded the model. Only a backend that loads on demand tells that it did not."""
    if turn.found_unloaded or turn.load_ms:
        return True
    return False if traits_of(evidence.cell).loads_on_demand else None


def _reused_stable_context(turn: Sample, evidence: Evidence) -> bool | None:
    """Return whether the cache served the stable context, or None if neither a counter nor the time shows it."""
    cache = cache_use(evidence, turn.tier_tokens)
    loss = cache.loss(turn)
    if loss is None:
        return None
    if loss.counted:
        return cache.kept_some(loss)
    standing = cache.standing(loss)
    return None if standing == Standing.DOUBTFUL else standing == Standing.REUSED
