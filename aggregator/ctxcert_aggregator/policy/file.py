"""Policy files: named profiles in TOML, each filled in from a built-in one."""

import difflib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from google.protobuf.json_format import ParseDict
from pydantic import BeforeValidator, Field, field_validator

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.scope import AGENT
from ctxcert.text.toml import Section, load_toml
from ctxcert.text.units import format_tokens, parse_tokens
from ctxcert.v1.policy_pb2 import Profile, Workload
from ctxcert_aggregator.policy.profiles import (
    DEFAULT_AGENT_PROFILE,
    DEFAULT_PROFILE,
    LARGEST_TIER,
    LEAST_HISTORY_TURNS,
    LEAST_OUTPUT_TOKENS,
    LEAST_SUFFIX_TOKENS,
    LONGEST_LOAD_S,
    LONGEST_PAUSE_S,
    MOST_USERS,
    SMALLEST_TIER,
    USUAL_LOAD_S,
    built_in_profiles,
    is_agent,
    problem_with,
)


def _tokens(value: object) -> object:
    return parse_tokens(value) if isinstance(value, str) else value


Tokens = Annotated[int, BeforeValidator(_tokens), Field(le=LARGEST_TIER)]
Milliseconds = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class BudgetSection(Section):
    first_output_ms: Milliseconds | None = None
    turn_ms: Milliseconds | None = None


class QualitySection(Section):
    floor: Share | None = None
    keep: Share | None = None


class ToolCallSection(Section):
    floor: Share | None = None


class ProfileSection(Section):
    labels: dict[str, str] | None = None
    workload: Literal["stable-context", "agent"] | None = None
    tiers: Annotated[list[Annotated[Tokens, Field(ge=SMALLEST_TIER)]], Field(min_length=1)] | None = None
    output_tokens: Annotated[Tokens, Field(ge=LEAST_OUTPUT_TOKENS)] | None = None
    suffix_tokens: Annotated[Tokens, Field(ge=LEAST_SUFFIX_TOKENS)] | None = None
    history_turns: Annotated[int, Field(ge=LEAST_HISTORY_TURNS, le=1000)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    thinking: bool | None = None
    users: Annotated[int, Field(ge=1, le=MOST_USERS)] | None = None
    decode_ms_per_token: Milliseconds | None = None
    cold: BudgetSection | None = None
    warm: BudgetSection | None = None
    quality: QualitySection | None = None
    tool_calls: ToolCallSection | None = None
    untimed_limit_ms: Milliseconds | None = None
    least_load_s: Annotated[float, Field(ge=0, le=LONGEST_LOAD_S)] | None = None
    pause_s: Annotated[float, Field(ge=0, le=LONGEST_PAUSE_S)] | None = None
    refine: bool | None = None

    @field_validator("tiers")
    @classmethod
    def _ascending(cls, tiers: list[int]) -> list[int]:
        return ascending(tiers)


class PolicyFile(Section):
    profiles: Annotated[dict[str, ProfileSection], Field(min_length=1, max_length=limits.PROFILES)]


def ascending(tiers: list[int]) -> list[int]:
    """Return the tiers in order. One that is listed twice is refused, since it may be a typing error."""
    for tier, count in Counter(tiers).items():
        if count > 1:
            raise ValueError(f"{format_tokens(tier)} is listed twice")
    return sorted(tiers)


def load_policy(path: Path, tiers: Sequence[int] = ()) -> dict[str, Profile]:
    """Read a policy file, and return its profiles by name.

    With `tiers`, every profile gets that ladder in place of its own, and the caller checks the one that it uses.
    """
    profiles = {}
    for name, section in load_toml(path, PolicyFile).profiles.items():
        profile = _filled_in(name, section)
        if tiers:
            profile.tiers[:] = tiers
        if problem := problem_with(profile, check_tiers=not tiers):
            raise ConfigError(f"{path}: profiles.{name}: {problem}")
        profiles[name] = profile
    return profiles


def _filled_in(name: str, section: ProfileSection) -> Profile:
    """Return a section as a whole profile. Keys that it leaves out come from a built-in one."""
    profile = _starting_point(name, section.workload)
    keys = section.model_dump(exclude_none=True, exclude={"workload"})
    workload = {key: keys.pop(key) for key in Workload.DESCRIPTOR.fields_by_name if key in keys}
    ParseDict(keys | {"name": name, "workload": workload}, profile)
    if profile.least_load_s == USUAL_LOAD_S:
        profile.ClearField("least_load_s")  # so that writing the default out changes no profile, and ends no record
    if profile.workload.users == 1:
        profile.workload.ClearField("users")  # for the same reason, and so that older agents can still run it
    return profile


def _starting_point(name: str, workload: str | None) -> Profile:
    """Return the built-in profile of this name, or else the default one of this workload.

    With a built-in name and the other workload, only the budgets are those of the name.
    """
    built_in = built_in_profiles()
    named = built_in.get(name)
    if named and (workload is None or is_agent(named) == (workload == AGENT)):
        return named
    profile = built_in[DEFAULT_AGENT_PROFILE if workload == AGENT else DEFAULT_PROFILE]
    if named:
        profile.MergeFrom(Profile(cold=named.cold, warm=named.warm, decode_ms_per_token=named.decode_ms_per_token))
    return profile


def read_section(name: str, keys: dict[str, object]) -> Profile:
    """Return the profile that a policy file with these valid keys would give."""
    return _filled_in(name, ProfileSection.model_validate(keys))


def choose_profile(path: Path | None, name: str | None, tiers: Sequence[int] = ()) -> Profile:
    """Return the profile of that name, from the file or the built-in ones.

    Without a name, a file with one profile means that one. Falling back to the default would ignore the file unnoticed.
    """
    in_file = load_policy(path, tiers) if path else {}
    if name is None and len(in_file) == 1:
        [only] = in_file.values()
        return only
    if name is None and in_file and DEFAULT_PROFILE not in in_file:
        raise ConfigError(f"{path} has several profiles; pass --profile with one of: {', '.join(in_file)}")
    profiles = built_in_profiles() | in_file
    name = name or DEFAULT_PROFILE
    if name not in profiles:
        nearest = difflib.get_close_matches(name, profiles, n=len(profiles), cutoff=0)
        raise ConfigError(f"there is no profile {name!r}; there are: {', '.join(nearest)}")
    if tiers:
        profiles[name].tiers[:] = tiers
    return profiles[name]
