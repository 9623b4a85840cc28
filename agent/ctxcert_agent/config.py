"""The agent's config file. Only this names programs, paths and URLs; nothing that the aggregator sends can."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ctxcert.errors import ConfigError
from ctxcert.facts import declare
from ctxcert.rpc.network import normal_address
from ctxcert.text.toml import Section, load_toml
from ctxcert_agent.backends.registry import BACKENDS, server_root
from ctxcert_agent.target import Target

CHECK_INTERVAL_S = 60
_USUAL_CONTENOX = "/usr/local/bin/contenox"


def _absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} must be an absolute path, since the service has a user and a folder of its own")
    return text


def _url(text: str) -> str:
    if text.startswith(("~", ".")) or (text.endswith(".lease") and "://" not in text):
        _absolute(text)
    try:
        return server_root(text)
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _kind(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{name!r} is none of {', '.join(BACKENDS)}")
    return name


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Command = Annotated[list[str], Field(min_length=1)]


class BackendSection(Section):
    url: Annotated[str, AfterValidator(_url)]
    kind: Annotated[str, AfterValidator(_kind)] | None = None
    include: list[str] = Field(default=["*"], min_length=1)
    exclude: list[str] = Field(default_factory=list)
    contenox: AbsolutePath | None = None
    raw: bool = False
    chain: AbsolutePath | None = None
    context_dir: AbsolutePath | None = None
    api_key_env: str | None = None
    api_key_file: AbsolutePath | None = None
    facts: dict[str, object] = Field(default_factory=dict)
    drain: Command | None = None
    restore: Command | None = None

    @field_validator("facts")
    @classmethod
    def _declarable(cls, facts: dict[str, object]) -> dict[str, object]:
        for name, value in facts.items():
            if type(value) not in (str, int, float):
                raise ValueError(f"{name} must be text or a number")
            try:
                declare(name, str(value))
            except ConfigError as error:
                raise ValueError(str(error)) from None
        return facts

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.drain) != bool(self.restore):
            raise ValueError("drain and restore go together")
        for one, other in (("raw", "contenox"), ("raw", "chain"), ("api_key_env", "api_key_file")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{one} and {other} cannot be used together")
        return self


class AgentFile(Section):
    aggregator: Annotated[list[Annotated[str, AfterValidator(normal_address)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    contenox: AbsolutePath | None = None
    catalogue: AbsolutePath | None = None
    socket: AbsolutePath | None = None
    check_interval_s: Annotated[float, Field(ge=0.1, le=300)] = CHECK_INTERVAL_S  # a check also renews the lease
    labels: dict[str, str] = Field(default_factory=dict)
    backends: list[BackendSection] = Field(default_factory=list)

    @field_validator("backends")
    @classmethod
    def _distinct(cls, backends: list[BackendSection]) -> list[BackendSection]:
        urls = [backend.url for backend in backends]
        if twice := next((url for url in urls if urls.count(url) > 1), None):
            raise ValueError(f"{twice} is listed twice")
        return backends


@dataclass(frozen=True)
class Source:
    """A backend, and which of its models to certify."""

    target: Target
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    drain: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()

    def wants(self, model: str) -> bool:
        def matches(patterns: tuple[str, ...]) -> bool:
            return any(model == pattern or fnmatchcase(model, pattern) for pattern in patterns)

        return matches(self.include) and not matches(self.exclude)


@dataclass(frozen=True)
class Settings:
    state_dir: Path
    sources: list[Source]
    labels: dict[str, str]
    check_interval_s: float = CHECK_INTERVAL_S
    aggregator: Sequence[str] = ()  # instead of the addresses that the aggregator has given
    # For `ctxcert certify`: exactly the target's model, measured at once, with every error going to the terminal.
    attended: bool = False
    socket: Path | None = None  # instead of the usual one

    @property
    def cache_dir(self) -> Path:
        return self.state_dir / "cache"


def load_settings(path: Path, state_dir: Path) -> Settings:
    file = load_toml(path, AgentFile)
    sources = [_source(file, backend) for backend in file.backends]
    socket = Path(file.socket) if file.socket else None
    return Settings(state_dir, sources, file.labels, file.check_interval_s, file.aggregator, socket=socket)


def _source(file: AgentFile, backend: BackendSection) -> Source:
    def path(text: str | None) -> Path | None:
        return Path(text) if text else None

    # A missing contenox shows as a problem of the backend. The raw route is never taken unasked.
    contenox = backend.contenox or file.contenox or shutil.which("contenox") or _USUAL_CONTENOX
    target = Target(
        url=backend.url,
        backend=backend.kind,
        contenox=None if backend.raw else Path(contenox).absolute(),
        facts={name: str(value) for name, value in backend.facts.items()},
        catalogue=path(file.catalogue),
        api_key_env=backend.api_key_env,
        api_key_file=path(backend.api_key_file),
        chain=path(backend.chain),
        context_dir=path(backend.context_dir),
    )
    commands = (tuple(backend.drain or ()), tuple(backend.restore or ()))
    return Source(target, tuple(backend.include), tuple(backend.exclude), *commands)
