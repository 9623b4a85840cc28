"""The built-in profiles, and what makes a profile possible."""

import itertools
import math

from ctxcert.text.units import format_tokens
from ctxcert.v1.policy_pb2 import Budget, Profile, QualityLimits, Workload

DEFAULT_PROFILE = "agentic"
SMALLEST_TIER, LARGEST_TIER = 512, 16 * 2**20
LEAST_OUTPUT_TOKENS, LEAST_SUFFIX_TOKENS, LEAST_HISTORY_TURNS = 16, 32, 2


def _profile(name: str, warm_s: tuple[int, int], cold_s: tuple[int, int], per_token_ms: int) -> Profile:
    return Profile(
        name=name,
        tiers=[k * 1024 for k in (4, 8, 16, 32, 64, 128)],
        workload=Workload(output_tokens=256, suffix_tokens=256, history_turns=4, seed=1),
        decode_ms_per_token=per_token_ms,
        warm=Budget(first_output_ms=warm_s[0] * 1000, turn_ms=warm_s[1] * 1000),
        cold=Budget(first_output_ms=cold_s[0] * 1000, turn_ms=cold_s[1] * 1000),
        quality=QualityLimits(floor=0.6, keep=0.85),
        untimed_limit_ms=1_800_000,
    )


def built_in_profiles() -> dict[str, Profile]:
    profiles = (
        _profile("interactive", (2, 15), (30, 45), 50),
        _profile("agentic", (10, 40), (120, 150), 100),
        _profile("background", (60, 180), (600, 720), 250),
    )
    return {profile.name: profile for profile in profiles}


def checks_quality(profile: Profile) -> bool:
    return profile.quality.floor > 0 or profile.quality.keep > 0


def problem_with(profile: Profile) -> str | None:
    """What makes a whole profile impossible, naming its keys."""
    work, tiers = profile.workload, list(profile.tiers)
    limits = [profile.decode_ms_per_token, profile.untimed_limit_ms]
    limits += [ms for budget in (profile.cold, profile.warm) for ms in (budget.first_output_ms, budget.turn_ms)]
    if not all(0 < limit < math.inf for limit in limits):
        return "every time limit must be above 0"
    if not (0 <= profile.quality.floor <= 1 and 0 <= profile.quality.keep <= 1):
        return "quality.floor and quality.keep must be between 0 and 1"
    for key, least in (
        ("output_tokens", LEAST_OUTPUT_TOKENS),
        ("suffix_tokens", LEAST_SUFFIX_TOKENS),
        ("history_turns", LEAST_HISTORY_TURNS),
    ):
        if getattr(work, key) < least:
            return f"{key} must be at least {least}"
    if not tiers or any(low >= high for low, high in itertools.pairwise(tiers)):
        return "tiers must hold at least one size, in ascending order"
    if tiers[0] < SMALLEST_TIER or tiers[-1] > LARGEST_TIER:
        return f"tiers must be between {SMALLEST_TIER} and {format_tokens(LARGEST_TIER)} tokens (4k is 4096)"
    history = work.history_turns * (work.suffix_tokens + work.output_tokens)
    if tiers[0] < 2 * history:
        return (
            f"tiers: {format_tokens(tiers[0])} is less than twice the history of {history} tokens, which is "
            "history_turns x (suffix_tokens + output_tokens); lower those in a policy file, or start at "
            f"{format_tokens(2 * history)}"
        )
    return None
