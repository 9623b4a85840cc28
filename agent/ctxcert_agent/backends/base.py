"""What the agent needs from a backend. A new one subclasses this and joins the table in `registry`."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts
from ctxcert.v1.cell_pb2 import Capacity
from ctxcert.v1.hardware_pb2 import ModelShape
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, Sample
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.reply import Message, OnOutput, Reply
from ctxcert_agent.wire.tap import Decoder


@dataclass
class Description:
    facts: Facts
    capacity: Capacity = field(default_factory=Capacity)
    shape: ModelShape | None = None  # only when there is no file to read it from
    weights: Path | None = None  # the model's file or folder on this host
    # The backend itself, never a tunnel or proxy before it: this host's hardware is the cell's only if it is set.
    process: LocalProcess | None = None
    gpu_layer_limit: int | None = None
    keeps_part_on_cpu: bool = False  # by a setting other than that limit
    loaded: bool | None = None  # None for a backend that holds its model for as long as it runs
    instance: str = ""  # when the backend names its own
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Route:
    """How contenox is told to reach a backend through the tap."""

    type: str
    url: str
    env: dict[str, str] = field(default_factory=dict)


class Backend(ABC):
    name: ClassVar[str]
    usual_port: ClassVar[int | None] = None
    counts_for_free: ClassVar[bool] = False  # otherwise a count is a turn, and empties the cache
    has_one_slot: ClassVar[bool] = False  # so a run locks its users out
    load_limit_ms: ClassVar[float] = 600_000

    def __init__(self, target: Target) -> None:
        self.target = target
        self.model = target.model or ""
        self.load_ms = target.load_ms  # of the latest load that happened outside a measured turn

    @classmethod
    def usual_url(cls) -> str | None:
        """Where to look for it on this host."""
        return f"http://127.0.0.1:{cls.usual_port}" if cls.usual_port else None

    @classmethod
    def takes(cls, url: str) -> bool:
        return url.startswith(("http://", "https://"))

    @property
    @abstractmethod
    def endpoint(self) -> Endpoint: ...

    @abstractmethod
    async def recognise(self) -> bool:
        """Whether the program at the address is of this kind."""

    @abstractmethod
    async def models(self) -> list[str]:
        """The names that it serves. No model is loaded."""

    @abstractmethod
    async def describe(self) -> Description:
        """Read the facts and settle `model`, without loading it."""

    @abstractmethod
    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        """One turn at temperature 0. A failure is reported in the reply, not raised."""

    @abstractmethod
    def new_decoder(self) -> Decoder: ...

    @abstractmethod
    def route(self, tap_address: str) -> Route: ...

    async def close(self) -> None:  # noqa: B027
        """Leave the backend as it was found."""

    async def count(self, messages: Sequence[Message]) -> int | None:
        """The prompt's size with its chat template, or None if the backend will not say."""
        reply = await self.raw_turn(messages, 1, lambda _: None)
        if reply.failure:
            raise reply.failure
        return reply.figures.prompt_tokens or None

    async def begin(self, tier_tokens: int) -> int | None:
        """Get ready for a run, and give the window that it will have, if known."""
        return None

    async def release(self) -> None:  # noqa: B027
        """Let go of whatever counts and raw turns hold, so that another caller can be served."""

    async def load(self) -> None:  # noqa: B027
        """Open the model, on a backend that does so on demand."""

    async def settle(self, reply: Reply) -> None:  # noqa: B027
        """Put right what a reply's own figures leave open, before anything else is sent."""

    async def is_loaded(self) -> bool:
        return True

    async def has_user(self) -> bool:
        """Whether a run now would get in someone's way. Asked between runs."""
        return await self.is_busy()

    async def is_busy(self) -> bool:
        """Whether it is known to be working for someone, asked between our turns."""
        return False

    async def observe(self) -> Sample:
        """The window and the placement just after a turn, where the backend tells."""
        return Sample()

    def choose_model(self, served: Sequence[str]) -> str:
        """Some servers answer for any name, so a wrong one would certify another model than was meant."""
        if not served:
            raise Failure(ERROR_KIND_SETUP, f"{self.name} at {self.target.url} has no model")
        if self.model in served or (not self.model and len(served) == 1):
            self.model = self.model or served[0]
            return self.model
        nearest = ", ".join(difflib.get_close_matches(self.model, served, n=10, cutoff=0))
        problem = f"no model {self.model!r}" if self.model else "several models"
        raise ConfigError(f"{self.name} at {self.target.url} has {problem}; pass --model with one of: {nearest}")
