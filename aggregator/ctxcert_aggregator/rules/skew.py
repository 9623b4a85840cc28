"""What an agent lacks for a job, and how that is told to people."""

import functools
from collections.abc import Iterable, Sequence

from ctxcert.abilities import missing
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.judge.skew import needed_by


@functools.lru_cache(maxsize=64)
def needed_by_stored(profile: bytes) -> frozenset[str]:
    """Return what a serialised profile needs. It is cached, since thousands of cells share a few profiles."""
    return frozenset(needed_by(Profile.FromString(profile)))


def missing_for_job(needed_by_profile: Iterable[str], lacked: Iterable[str], abilities: Iterable[str]) -> list[str]:
    """Return the abilities that keep an agent from doing a job.

    `lacked` are those for which one of the job's runs was refused. A run may need more than its profile shows.
    """
    return missing([*needed_by_profile, *lacked], abilities)


def too_old_reason(profile_name: str, missing_abilities: Sequence[str]) -> str:
    """Return why a job waits or is refused."""
    lacks = ", ".join(missing_abilities)
    return f"the agent is too old for the profile {profile_name} (it lacks {lacks}); upgrade the agent"


def too_old_sentence(profile_name: str, missing_abilities: Sequence[str]) -> str:
    """Return the same reason as a sentence, for a flag or an answer."""
    reason = too_old_reason(profile_name, missing_abilities)
    return f"{reason[0].upper()}{reason[1:]}."
