"""What an agent may run and reach. Nothing that the aggregator sends can add to it."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """One model on one backend, and the route to it."""

    url: str
    backend: str | None = None  # detected when absent
    model: str | None = None  # may be absent when the backend has only one
    contenox: Path | None = None  # absent means the raw route
    facts: dict[str, str] = field(default_factory=dict)  # declared by the operator
    catalogue: Path | None = None  # the operator's additions to the device catalogue
    load_ms: float | None = None  # for a backend that opens its model at start-up, as seen by its launcher


@dataclass(frozen=True)
class AgentConfig:
    node: str
    aggregator: str  # a gRPC address
    state_dir: Path
    targets: list[Target]
