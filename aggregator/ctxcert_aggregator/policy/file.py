"""Policy files: named profiles in TOML, each filled in from a built-in one."""

import difflib
from pathlib import Path
from typing import Annotated

from google.protobuf.json_format import ParseDict
from pydantic import BeforeValidator, Field, field_validator

from ctxcert.errors import ConfigError
from ctxcert.text.toml import Section, load_toml
from ctxcert.text.units import format_tokens, parse_tokens
from ctxcert.v1.policy_pb2 import Profile, Workload
from ctxcert_aggregator.policy import profiles as policy


def _tokens(value: object) -> object:
    return parse_tokens(value) if isinstance(value, str) else value


Tokens = Annotated[int, BeforeValidator(_tokens), Field(le=policy.LARGEST_TIER)]
Milliseconds = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class BudgetSection(Section):
    first_output_ms: Milliseconds | None = None
    turn_ms: Milliseconds | None = None


class QualitySection(Section):
    floor: Share | None = None
    keep: Share | None = None


class ProfileSection(Section):
    tiers: Annotated[list[Annotated[Tokens, Field(ge=policy.SMALLEST_TIER)]], Field(min_length=1)] | None = None
    output_tokens: Annotated[Tokens, Field(ge=policy.LEAST_OUTPUT_TOKENS)] | None = None
    suffix_tokens: Annotated[Tokens, Field(ge=policy.LEAST_SUFFIX_TOKENS)] | None = None
    history_turns: Annotated[int, Field(ge=policy.LEAST_HISTORY_TURNS, le=1000)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    decode_ms_per_token: Milliseconds | None = None
    cold: BudgetSection | None = None
    warm: BudgetSection | None = None
    quality: QualitySection | None = None
    untimed_limit_ms: Milliseconds | None = None

    @field_validator("tiers")
    @classmethod
    def _ascending(cls, tiers: list[int]) -> list[int]:
        return ascending(tiers)


class PolicyFile(Section):
    profiles: Annotated[dict[str, ProfileSection], Field(min_length=1)]


def ascending(tiers: list[int]) -> list[int]:
    if twice := next((tier for tier in tiers if tiers.count(tier) > 1), None):
        raise ValueError(f"{format_tokens(twice)} is listed twice")
    return sorted(tiers)


def load_policy(path: Path) -> dict[str, Profile]:
    """A profile with a built-in name starts from that one; any other starts from the default."""
    profiles = {}
    for name, section in load_toml(path, PolicyFile).profiles.items():
        built_in = policy.built_in_profiles()
        profile = profiles[name] = built_in.get(name, built_in[policy.DEFAULT_PROFILE])
        keys = section.model_dump(exclude_none=True)
        keys["workload"] = {key: keys.pop(key) for key in Workload.DESCRIPTOR.fields_by_name if key in keys}
        ParseDict(keys | {"name": name}, profile)
        if problem := policy.problem_with(profile):
            raise ConfigError(f"{path}: profiles.{name}: {problem}")
    return profiles


def choose_profile(path: Path | None, name: str | None) -> Profile:
    """A file with one profile means that one. Falling back to the default would ignore the file unnoticed."""
    own = load_policy(path) if path else {}
    if name is None and len(own) == 1:
        return next(iter(own.values()))
    if name is None and own and policy.DEFAULT_PROFILE not in own:
        raise ConfigError(f"{path} has several profiles; pass --profile with one of: {', '.join(own)}")
    profiles = policy.built_in_profiles() | own
    name = name or policy.DEFAULT_PROFILE
    if name not in profiles:
        nearest = difflib.get_close_matches(name, profiles, n=len(profiles), cutoff=0)
        raise ConfigError(f"there is no profile {name!r}; there are: {', '.join(nearest)}")
    return profiles[name]
