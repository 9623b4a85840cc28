"""The gates for several users: `users`, `isolation`, and the part of `quality` and `tool_calls` that is each user's."""

from collections.abc import Callable, Sequence

from ctxcert.traits import traits_of
from ctxcert.v1.record_pb2 import Score
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.samples import noise
from ctxcert_aggregator.judge.samples.probes import score_probes
from ctxcert_aggregator.judge.samples.tool_trials import score_trials
from ctxcert_aggregator.judge.samples.turns import completed
from ctxcert_aggregator.judge.samples.waves import waves_of, were_together
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import PROBE, TIMED, TOOL_CALL
from ctxcert_aggregator.policy.profiles import checks_quality, checks_tool_calls, has_several_users, users_of

_REFUSALS_TO_FAIL = 2  # once may be another client's request
# In standard errors. Every user is compared after every run, so it takes more than one comparison would.
_CLEAR_LEAD = 3.5
_LEAKS_TO_FAIL_EVERY_TIER = 2  # one wrong answer may be another user's value by chance
_LEAK_ADVICE = "the backend leaks between users; turn off any cache that they share, or try another version of it"
_UNEVEN_ADVICE = "one slot or cache of the backend may be at fault, so try another version of it"


def check(tier: Tier) -> Finding | None:
    """Check that the backend takes the requests of all users at once. It may make them wait; the budgets judge that."""
    if not has_several_users(tier.profile):
        return None
    users = users_of(tier.profile)
    if traits_of(tier.cell).one_caller_at_a_time:
        sentence = (
            "The backend has one slot, and turns every other caller away while one has a session open; "
            f"{users} users need another kind of server."
        )
        return Finding(FAIL, sentence)
    refusals = [turn for wave in waves_of(tier.samples()) for turn in _turned_away(wave)[:1]]
    if len(refusals) >= _REFUSALS_TO_FAIL:
        sentence = (
            f"In {len(refusals)} waves the backend served some of the {users} users and turned another away: "
            f"{refusals[-1].error.message}; let it take {users} requests at once."
        )
        return Finding(FAIL, sentence)
    timed = [wave for wave in waves_of(tier.samples()) if any(turn.kind in TIMED for turn in wave)]
    together = sum(1 for wave in timed if were_together(wave, users))
    if not together:
        return Finding(INCONCLUSIVE, f"The requests of all {users} users were never open at the backend at once.")
    sentence = f"In {together} of {len(timed)} timed waves, all {users} users had a request open at one moment."
    return Finding(PASS, sentence)


def _turned_away(wave: Sequence[Sample]) -> list[Sample]:
    """Return the turns that the backend was too busy for while it served another of our users."""
    if not any(map(completed, wave)):
        return []
    return [turn for turn in wave if turn.error.kind == ERROR_KIND_BUSY]


def isolation(tier: Tier) -> Finding | None:
    """Check that no answer held what only another user had sent. One is enough to fail."""
    if not has_several_users(tier.profile):
        return None
    answers = [sample for sample in tier.samples() if completed(sample) and sample.HasField("company")]
    leaks = _count_leaks(tier.samples())
    if leaks:
        count = f"{leaks} of {max(leaks, len(answers))}"
        return Finding(FAIL, f"{count} answers held another user's facts, so {_LEAK_ADVICE}.")
    elsewhere = tier.remembered_for_all("leaks", lambda: _count_leaks(tier.evidence.samples))
    if elsewhere >= _LEAKS_TO_FAIL_EVERY_TIER:
        return Finding(FAIL, f"At other tiers, {elsewhere} answers held another user's facts, so {_LEAK_ADVICE}.")
    if not answers:
        return Finding(INCONCLUSIVE, "No answer was given.")
    return Finding(PASS, f"None of {len(answers)} answers held another user's facts.")


def _count_leaks(samples: Sequence[Sample]) -> int:
    return sum(1 for sample in samples if sample.company.facts_of_others)


def probes_of_each(tier: Tier) -> Finding | None:
    """Fail if the right answers of the other users hide the wrong ones of one user."""
    if not has_several_users(tier.profile) or not checks_quality(tier.profile) or not tier.baseline.kinds:
        return None

    def score(samples: Sequence[Sample]) -> Score:
        return score_probes(samples).of_kinds(tier.baseline.kinds).score()

    return _one_user_short(tier, tier.samples(PROBE), score, tier.baseline.limit, "probes")


def tool_calls_of_each(tier: Tier) -> Finding | None:
    """Fail if the right calls of the other users hide the wrong ones of one user."""
    if not has_several_users(tier.profile) or not checks_tool_calls(tier.profile):
        return None

    def score(samples: Sequence[Sample]) -> Score:
        trials = score_trials(samples)
        return Score(hits=trials.right, count=trials.count - trials.unfinished)

    return _one_user_short(tier, tier.samples(TOOL_CALL), score, tier.profile.tool_calls.floor, "tool calls")


def _one_user_short(
    tier: Tier, samples: Sequence[Sample], score: Callable[[Sequence[Sample]], Score], limit: float, what: str
) -> Finding | None:
    for user in range(1, users_of(tier.profile) + 1):
        own = score([sample for sample in samples if sample.company.user == user])
        if not own.count or noise.rate(own) >= limit:
            continue
        others = score([sample for sample in samples if sample.company.user != user])
        if noise.lead(others, own) > _CLEAR_LEAD:
            sentence = (
                f"User {user} got {own.hits} of {own.count} {what} right against a limit of {limit:.2f}, and the "
                f"others {others.hits} of {others.count}; {_UNEVEN_ADVICE}."
            )
            return Finding(FAIL, sentence)
    return None
