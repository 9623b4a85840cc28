"""Checking the options of `certify`, and turning them into a request and a target."""

import shutil
import socket
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from ctxcert.errors import ConfigError
from ctxcert.facts import declare
from ctxcert.text.times import stamp
from ctxcert.text.units import format_tokens
from ctxcert.v1.control_service_pb2 import CertifyRequest
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK, Level, Profile
from ctxcert_agent.backends.registry import BACKENDS, server_root
from ctxcert_agent.callers.own_agent import find_agent
from ctxcert_agent.target import Target
from ctxcert_aggregator.policy.file import ascending, choose_profile
from ctxcert_aggregator.policy.profiles import DEFAULT_AGENT_PROFILE, LONGEST_PAUSE_S, is_agent, problem_with
from ctxcert_cli.demo.setup import DEMO_POLICY


@dataclass(frozen=True)
class Options:
    """The options of `ctxcert certify`, as click has parsed them."""

    demo: bool
    url: str | None
    backend: str | None
    model: str | None
    contenox: str | None
    raw: bool
    api_key_env: str | None
    api_key_file: Path | None
    chain: Path | None
    agent: str | None
    context_dir: Path | None
    policy: Path | None
    profile: str | None
    tiers: list[int] | None
    users: list[int] | None
    level: str | None
    pause: float | None
    require: int | None
    require_certified: bool
    refine: bool
    dry_run: bool
    max_time: float | None
    facts: tuple[str, ...]
    catalogue: Path | None
    fresh: bool
    state_dir: Path
    report: Path | None
    as_json: bool


_CONFLICTS = (
    ("demo", "url"),
    ("demo", "backend"),
    ("demo", "model"),
    ("demo", "users"),
    ("raw", "contenox"),
    ("raw", "chain"),
    ("raw", "agent"),
    ("chain", "agent"),
    ("api_key_env", "api_key_file"),
    ("demo", "dry_run"),
    ("dry_run", "report"),
)
_LONGEST_MAX_TIME = timedelta(days=30)


def request_for(options: Options) -> CertifyRequest:
    """Return what the aggregator is asked to certify."""
    return CertifyRequest(
        node=socket.gethostname(),
        profile=_profile(options),
        level=_level(options),
        fresh=options.fresh,
        deadline=_deadline(options),
    )


def _deadline(options: Options) -> Timestamp | None:
    """Return the moment at which --max-time is up. Requests that are given the same moment share the time."""
    if options.max_time is None:
        return None
    if not 0 < options.max_time <= _LONGEST_MAX_TIME.total_seconds():
        raise ConfigError(f"--max-time must be above 0, and at most {_LONGEST_MAX_TIME.days}d")
    return stamp(datetime.now(UTC) + timedelta(seconds=options.max_time))


def _level(options: Options) -> Level.ValueType:
    if options.level is None:
        return LEVEL_QUICK if options.demo else LEVEL_FULL
    return LEVEL_QUICK if options.level == "quick" else LEVEL_FULL


def _profile(options: Options) -> Profile:
    policy = options.policy
    if policy is None and options.demo:
        policy = DEMO_POLICY
    name = options.profile
    if options.agent and not name and not options.policy:
        name = DEFAULT_AGENT_PROFILE
    try:
        tiers = ascending(options.tiers or [])
    except ValueError as error:
        raise ConfigError(f"--tiers: {error}") from None
    profile = choose_profile(policy, name, tiers)
    _check_route(options, profile)
    if options.refine:
        profile.refine = True
    if options.pause is not None:
        if options.pause > LONGEST_PAUSE_S:
            raise ConfigError(f"--pause can be at most {LONGEST_PAUSE_S // 60}m")
        if options.pause and _level(options) != LEVEL_FULL:
            raise ConfigError("--pause needs --level full: the pause follows the confirmed tier")
        profile.pause_s = options.pause
    if problem := problem_with(profile):
        raise ConfigError(problem)
    if options.require and options.require > profile.tiers[-1]:
        top = format_tokens(profile.tiers[-1])
        raise ConfigError(f"--require {format_tokens(options.require)} is above the top of the ladder, {top}")
    return profile


def _check_route(options: Options, profile: Profile) -> None:
    """Raise ConfigError for an option that the profile's workload would ignore, or cannot run with."""
    if options.agent and not is_agent(profile):
        raise ConfigError(f'--agent needs a profile with workload = "agent", such as coding, and not {profile.name}')
    if options.raw and is_agent(profile):
        raise ConfigError(f"the profile {profile.name} measures a contenox agent, so it cannot be used with --raw")
    if options.chain and is_agent(profile):
        raise ConfigError(f"the profile {profile.name} measures a contenox agent; pass its chain with --agent")


def target_for(options: Options) -> Target:
    """Return what the agent is to measure. Its URL is empty if the backend is still to be found or started."""
    for one, other in _CONFLICTS:
        if getattr(options, one) and getattr(options, other):
            raise ConfigError(f"--{one} and --{other} cannot be used together".replace("_", "-"))
    if options.backend and options.backend not in BACKENDS:
        raise ConfigError(f"--backend must be one of {', '.join(BACKENDS)}, not {options.backend!r}")
    return Target(
        url=server_root(options.url) if options.url is not None else "",
        backend=options.backend,
        model=options.model,
        facts=_declared_facts(options.facts),
        catalogue=options.catalogue,
        contenox=_find_contenox(options),
        api_key_env=options.api_key_env,
        api_key_file=options.api_key_file,
        chain=options.chain,
        agent=find_agent(options.agent, [Path.cwd(), Path.home()]) if options.agent else None,
        context_dir=options.context_dir,
        may_load=True,
    )


def _declared_facts(pairs: tuple[str, ...]) -> dict[str, str]:
    facts = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise ConfigError(f"--fact takes NAME=VALUE, not {pair!r}")
        name = name.strip()
        declare(name, value)  # raises if the name or the value is wrong
        facts[name] = value
    return facts


def _find_contenox(options: Options) -> Path | None:
    """Return the contenox program, or None if it is left out or is not on PATH."""
    if options.raw:
        return None
    if found := shutil.which(options.contenox or "contenox"):
        return Path(found).absolute()
    if options.contenox:
        raise ConfigError(f"--contenox: {options.contenox} is not a program that can be run")
    return None
