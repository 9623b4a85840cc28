"""What the agent needs from a backend. A new one subclasses `Backend` and joins the table in `registry`."""

import difflib
import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts
from ctxcert.v1.cell_pb2 import BackendTraits, Capacity
from ctxcert.v1.hardware_pb2 import ModelShape
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_SETUP, Sample
from ctxcert_agent.backends.settings import mentions_host_memory, mentions_separate_caches
from ctxcert_agent.cache import Cache
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.reply import Message, OnOutput, Reply
from ctxcert_agent.wire.tap import Decoder


class PartOnHost(enum.Enum):
    """Whether a setting, other than the limit on GPU layers, keeps weights or the KV cache in host memory.

    The `offload` fact excuses a split, so it needs YES. The `part_on_host` trait only keeps arithmetic from ruling a
    tier out, so MAYBE is enough for it.
    """

    NO = enum.auto()
    MAYBE = enum.auto()
    YES = enum.auto()


class Think(enum.StrEnum):
    """The values of a chain's `execute_config.think` that are measured. A raw turn sends what contenox would."""

    AUTO = "auto"  # nothing is sent, and the server decides
    OFF = "off"
    ON = "medium"  # some templates refuse "high", which is what contenox makes of "on"


class ModelNotChosen(ConfigError):
    """The backend has several models and none was named, or it lacks the one that was."""

    def __init__(self, problem: str, models: Sequence[str]) -> None:
        super().__init__(problem, f"pass --model with one of: {', '.join(models[:10])}")
        self.models = models


class Swapped(Failure):
    """The model's process came or went while it was being read. That is no change of its cell."""

    def __init__(self) -> None:
        super().__init__(ERROR_KIND_BUSY, "the model was loaded or unloaded while it was being read")


@dataclass
class Description:
    """What a backend and its process tell about one model."""

    facts: Facts
    capacity: Capacity = field(default_factory=Capacity)
    shape: ModelShape | None = None  # only when there is no file to read it from
    weights: Path | None = None  # the model's file or folder on this host
    # The backend itself, never a tunnel or proxy in front of it. This host's hardware is the cell's only if it is set.
    process: LocalProcess | None = None
    holder: LocalProcess | None = None  # the one that has this model, where `process` starts one for each
    devices_elsewhere: str = ""  # why some of its devices may be on other hosts, as a sentence
    gpu_layer_limit: int | None = None  # the output layer counts as one
    uses_no_gpu: bool = False  # not even to read prompts
    part_on_host: PartOnHost | None = None  # None when the backend's module could not tell
    # Which weights those settings put there, where it is known.
    weights_on_host: Literal["none", "experts"] | None = None
    loaded: bool | None = None  # None for a backend that holds its model for as long as it runs
    instance: str = ""  # set when the backend has its own name for this run of its process
    # For a backend that tells little of a model that is not loaded: all that it shows of how the model will be loaded.
    setup: str = ""
    is_sketch: bool = False  # it did tell little, so what was last read with the same `setup` stands
    weights_downloaded: bool = False  # by the server itself, so they may be newer than its process
    converted_to: str | None = None  # the type into which it turns unquantised weights as it loads them
    traits: BackendTraits = field(default_factory=BackendTraits)  # those that only this description can tell
    notes: list[str] = field(default_factory=list)

    @property
    def model_process(self) -> LocalProcess | None:
        return self.holder or self.process

    def check_process(self) -> None:
        """Raise Swapped if the model's process has ended, since what was read of it may then be only a part."""
        if self.model_process and self.model_process.has_ended():
            raise Swapped


@dataclass(frozen=True)
class Route:
    """How contenox is told to reach a backend through the tap."""

    type: str
    url: str
    env: dict[str, str] = field(default_factory=dict)
    think: Think = Think.AUTO
    think_provider: str | None = None  # as in Backend
    files: dict[str, str] = field(default_factory=dict)  # for contenox's data folder, by name


@dataclass(frozen=True)
class WindowVariable:
    """The environment variable that makes contenox ask a backend for a window, with advice for the operator."""

    name: str
    value: int
    explanation: list[str]
    warning: str | None = None


@dataclass(frozen=True)
class ModelCopy:
    """A second name for a model, under which the server opens one window whatever its own default is."""

    name: str
    commands: list[str]  # for a POSIX shell
    explanation: str


@dataclass(frozen=True)
class Activity:
    """What a backend shows of its use. A spot check goes by it."""

    mark: str = ""  # changes whenever the backend has served a request
    obstacle: str = ""  # why a small turn could do harm however long the backend has been idle
    hides_requests: bool = False  # a request in progress shows only as a connection


class Backend(ABC):
    """A connection to one program that serves models. Each default claims as little as possible about it."""

    name: ClassVar[str]
    usual_port: ClassVar[int | None] = None
    how_to_add_model: ClassVar[str] = "add one to it"
    counts_for_free: ClassVar[bool] = False  # if False, counting tokens takes a turn, which empties the cache
    has_one_slot: ClassVar[bool] = False  # if True, a run locks the backend's users out
    unloads_models: ClassVar[bool] = False  # if True, a model may be loaded or unloaded between two questions
    load_limit_ms: ClassVar[float] = 600_000
    usual_think: ClassVar[Think] = Think.AUTO  # outside a run
    # The contenox provider that drops `think` unless the model is declared to have that capability, if there is one.
    think_provider: ClassVar[str | None] = None
    # A spot check waits until the backend has been idle for this long, since it may evict a user's cached context.
    spot_idle_s: ClassVar[float] = 7200
    # What becomes of a prompt that is longer than the window, for `ctxcert settings`.
    on_overflow: ClassVar[str] = "Check that this server refuses a prompt that is over its window, and does not cut it."

    # The traits that no setting changes. BackendTraits in cell.proto explains them.
    loads_on_demand: ClassVar[bool] = False
    caller_chooses_window: ClassVar[bool] = False
    how_to_widen: ClassVar[str] = ""
    how_to_keep_loaded: ClassVar[str] = ""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.model = target.model or ""
        self.load_ms = target.load_ms  # of the latest load that happened outside a measured turn
        self.think = self.usual_think  # of every turn and count

    @cached_property
    def seen_before(self) -> Cache:
        """What earlier looks found out about the backend's process, which a later one may be unable to."""
        return Cache(self.target.cache_dir / "processes.jsonl" if self.target.cache_dir else Path(os.devnull))

    @classmethod
    def usual_url(cls) -> str | None:
        """Return where to look for this backend on this host, or None if it has no usual address."""
        return f"http://127.0.0.1:{cls.usual_port}" if cls.usual_port else None

    @classmethod
    def accepts_url(cls, url: str) -> bool:
        return url.startswith(("http://", "https://"))

    @classmethod
    def traits(cls, description: Description, settings: str | None) -> BackendTraits:
        """Return how the backend behaves, so that the judge needs to know no backend and no option.

        `settings` is the cell's `backend_settings` fact: read from the process, declared by the operator, or unknown.
        """
        if description.part_on_host is None:
            part_on_host = mentions_host_memory(settings or "")
        else:
            part_on_host = description.part_on_host is not PartOnHost.NO
        traits = BackendTraits(
            loads_on_demand=cls.loads_on_demand,
            caller_chooses_window=cls.caller_chooses_window,
            kv_per_slot=cls.has_kv_per_slot(settings),
            part_on_host=part_on_host,
            splits_layers=cls.splits_layers(settings),
            how_to_widen=cls.how_to_widen,
            how_to_keep_loaded=cls.how_to_keep_loaded,
            one_caller_at_a_time=cls.has_one_slot,
        )
        traits.MergeFrom(description.traits)
        return traits

    @classmethod
    def has_kv_per_slot(cls, settings: str | None) -> bool:
        """Return whether each slot has a KV cache of its own."""
        return mentions_separate_caches(settings or "")

    @classmethod
    def splits_layers(cls, settings: str | None) -> bool:
        """Return whether several devices are known to take turns. A wrong True can rule out a tier that works."""
        return False

    @classmethod
    def how_to_set_window(cls, tokens: int, slots: int) -> str:
        """Return advice on making the server open exactly this window in each slot."""
        return f"set its window to {tokens} tokens"

    @classmethod
    def window_variable(cls, tokens: int, settings: str | None) -> WindowVariable | None:
        """Return how contenox asks for this window, or None if the server chooses the window."""
        return None

    @classmethod
    def model_with_window(cls, model: str, tokens: int) -> ModelCopy | None:
        """Return how to give one model this window, or None if all of the server's models share a setting."""
        return None

    @property
    @abstractmethod
    def endpoint(self) -> Endpoint:
        """The host and port that the tap relays to."""

    @abstractmethod
    async def recognise(self) -> bool:
        """Return whether the program at the address is of this kind."""

    @abstractmethod
    async def models(self) -> list[str]:
        """Return the names of the models that it serves, without loading one."""

    @abstractmethod
    async def describe(self) -> Description:
        """Read the facts and set `model`, without loading the model."""

    @abstractmethod
    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        """Run one turn at temperature 0. A failure is reported in the reply, not raised."""

    @abstractmethod
    def new_decoder(self) -> Decoder:
        """Return a decoder for one connection through the tap."""

    @abstractmethod
    def route(self, tap_address: str) -> Route:
        """Return how contenox reaches this backend through the tap."""

    def readdress(self, tap_address: str, data: bytes) -> bytes:
        """Return bytes that were sent to the tap as they would have been sent to the backend's own address."""
        return data

    async def close(self) -> None:  # noqa: B027
        """Leave the backend as it was found."""

    async def count(self, messages: Sequence[Message]) -> int | None:
        """Return the prompt's size in tokens, chat template included, or None if the backend does not report it."""
        reply = await self.raw_turn(messages, 1, lambda _: None)
        if reply.failure:
            raise reply.failure
        return reply.figures.prompt_tokens or None

    async def set_thinking(self, on: bool) -> None:
        """Choose `think` so that the model reasons, or does not, as far as a request from contenox can decide it."""
        self.think = Think.ON if on else Think.OFF

    async def template_opens_reasoning(self) -> bool | None:
        """Return whether the chat template ends a prompt with <think>, or None if the backend cannot say."""
        return None

    async def begin(self, tier_tokens: int) -> int | None:
        """Prepare for a run, and return the window that it will have, if known."""
        return None

    async def release(self) -> None:  # noqa: B027
        """Free whatever counts and raw turns hold, so that another caller can be served."""

    async def load(self) -> None:  # noqa: B027
        """Load the model, on a backend that does so on demand."""

    async def settle(self, reply: Reply) -> None:  # noqa: B027
        """Correct the figures that a reply alone cannot give. Call it before anything else is sent."""

    async def is_loaded(self) -> bool:
        return True

    async def holder_pids(self) -> list[int] | None:
        """Return the processes that have the model now, on a backend that starts new ones at each load."""
        return None

    async def neighbours(self) -> list[str]:
        """Return the other loaded models that a run could push out, or slow down unseen."""
        return []

    async def has_user(self) -> bool:
        """Return whether a run now would disturb someone. It is asked between runs."""
        return await self.is_busy()

    async def is_busy(self) -> bool:
        """Return whether the backend is known to be working for someone else. It is asked between our turns."""
        return False

    async def activity(self) -> Activity:
        """Return what shows of the backend's use, without loading a model or counting as a use."""
        return Activity(obstacle="this kind of server does not show whether it is in use, or its model is loaded")

    async def observe(self) -> Sample:
        """Return the window and the placement just after a turn, as far as the backend reports them."""
        return Sample()

    def choose_model(self, served: Sequence[str]) -> str:
        """Set `model` to the one that was asked for, or else to the only one, and return it.

        Some servers answer for any name, so without this check a wrong name would certify the wrong model.
        """
        if not served:
            raise Failure(ERROR_KIND_SETUP, f"{self.name} at {self.target.url} has no model; {self.how_to_add_model}")
        if not self.model and len(served) == 1:
            self.model = served[0]
        if self.model in served:
            return self.model
        if not self.model:
            raise ModelNotChosen(f"{self.name} at {self.target.url} has several models", served)
        nearest_first = difflib.get_close_matches(self.model, served, n=len(served), cutoff=0)
        raise ModelNotChosen(f"{self.name} at {self.target.url} has no model {self.model!r}", nearest_first)
