"""The real worker and the real judge, on a backend that follows a machine's curves in simulated time."""

import asyncio
import contextlib
import itertools
import random
import re
import selectors
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.curves import Machine
from ctxcert.facts import known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.run_pb2 import Run
from ctxcert_agent.backends.base import Think
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.callers.raw import Raw
from ctxcert_agent.callers.registry import Callers
from ctxcert_agent.target import Target
from ctxcert_agent.wire.reply import Message, OnOutput, Output, Reply
from ctxcert_agent.worker import attempt, measure
from ctxcert_agent.worker.assignment import Assignment
from ctxcert_aggregator.judge.physics import memory_need
from tests.support.simulator import known_cell

_TOKEN_MARKS = " \n(),:?"  # a token for each: counts then add up, and code has about three characters to a token
_TOP_TIER = 128 * 1024
_BATCH_TOKENS = 2048  # a cancelled prefill stops only between batches
_PIECE_TOKENS = 32  # of output at a time, after the first token
_EXPLAINING_WORDS = ("the", "of", "and", "a", "to", "is", "it", "that", "with", "for", "each", "list", "loop", "sum")


@dataclass
class Accelerator:
    """One slot with a prefix cache. As modeld, it computes history again, and counts tokens only by taking a turn."""

    machine: Machine
    as_modeld: bool = False
    recall: float = 1  # the chance that a probe is answered rightly
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    busy_s: float = 0
    now_s: float = 0
    name = "simulated"
    target = Target("simulated")
    think = usual_think = Think.OFF
    has_one_slot = False
    load_ms = None
    load_limit_ms = 600_000
    _cached = ""

    @property
    def counts_for_free(self) -> bool:
        return not self.as_modeld

    @property
    def cell(self) -> Cell:
        machine = self.machine
        figures = {"memory_bytes": str(machine.memory_bytes), "memory_bandwidth_gb_s": str(machine.bandwidth_gb_s)}
        cell = known_cell(device_kind="gpu", offload="full", kv_precision="f16", **figures)
        cell.shape.CopyFrom(machine.shape)
        if window := _window_that_memory_allows(cell):
            cell.facts["window_tokens"].CopyFrom(known(FACT_SOURCE_BACKEND, window_tokens=window)["window_tokens"])
        if not self.as_modeld:  # modeld tells no template, so its token counts have to be checked
            for name, fact in known(FACT_SOURCE_BACKEND, model_digest="1", template_digest="1").items():
                cell.facts[name].CopyFrom(fact)
        return cell

    async def holder_pids(self) -> None:
        return None

    async def template_opens_reasoning(self) -> bool:
        return False

    async def count(self, messages: Sequence[Message]) -> int:
        """Return the prompt's size. As modeld, that takes a turn."""
        if self.as_modeld:
            await self.raw_turn(messages, 1, lambda _: None)
        return count_tokens(render(messages))

    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        """Take one turn, which lasts as long as the machine's curves say."""
        reply = Reply(self.now_s)
        prompt = render(messages)
        prompt_tokens = count_tokens(prompt)
        reusable = render(messages[:1]) if self.as_modeld else prompt
        reused_tokens = count_tokens(reusable[: common_prefix_length(self._cached, reusable)])

        self._cached = ""  # in case the turn is cancelled
        await self._prefill(min(reused_tokens, prompt_tokens - 1), prompt_tokens)
        self._cached = prompt
        prefill_ms = (self.now_s - reply.sent_at) * 1000

        words = self._answer(messages, output_tokens)[:output_tokens]
        cuts = [0, *range(1, len(words), _PIECE_TOKENS), len(words)]
        for start, end in itertools.pairwise(cuts):
            await self._work(self.machine.decode.ms(prompt_tokens + start, prompt_tokens + end))
            output = Output(self.now_s, "".join(words[start:end]))
            reply.outputs.append(output)
            on_output(output)
        self._cached += "".join(words)

        reply.report(
            prompt_tokens=prompt_tokens,
            reused_tokens=reused_tokens,
            completion_tokens=len(words),
            prefill_ms=prefill_ms,
        )
        reply.figures.ending = pb.ENDING_LENGTH if len(words) == output_tokens else pb.ENDING_STOP
        return reply

    async def _prefill(self, from_token: int, to_token: int) -> None:
        for start in range(from_token, to_token, _BATCH_TOKENS):
            end = min(start + _BATCH_TOKENS, to_token)
            await self._work(self.machine.prefill.ms(start, end))

    def _answer(self, messages: Sequence[Message], output_tokens: int) -> list[str]:
        """Return the tokens of the answer: a planted value, a long explanation, or two words."""
        question = messages[-1]["content"]
        if asked := re.search(r"value of (\w+)\?", question):
            value = _look_up(asked[1], messages[0]["content"])
            digits = value if self.rng.random() < self.recall else "0000"
            return [*digits, "."]
        if "Explain every" not in question:
            return [" word"] * 2
        function = re.search(r"def (\w+)", question)
        words = random.Random(question).choices(_EXPLAINING_WORDS, k=output_tokens - 1)
        return [f" {word}" for word in [function[1] if function else "it", *words]]

    async def _work(self, ms: float) -> None:
        self.busy_s += ms / 1000
        await asyncio.sleep(ms / 1000)

    async def is_loaded(self) -> bool:
        return True

    async def is_busy(self) -> bool:
        return False

    async def observe(self) -> pb.Sample:
        return pb.Sample()

    async def begin(self, tier_tokens: int) -> None:
        pass

    async def set_thinking(self, on: bool) -> None:
        pass

    async def release(self) -> None:
        pass

    async def settle(self, reply: Reply) -> None:
        pass


def _window_that_memory_allows(cell: Cell) -> int | None:
    """Return the largest window that a real server could open, or None if memory holds every tier."""
    tokens = _TOP_TIER
    while (need := memory_need(cell, tokens)) and not need.fits:
        tokens //= 2
    return tokens if tokens < _TOP_TIER else None


def _look_up(name: str, code: str) -> str:
    """Return the number that a constant stands for in the code, through any aliases, or "0"."""
    value = name
    while not value.isdigit():
        _, _, after_definition = code.partition(f"\n{value} = ")
        definition, _, _ = after_definition.partition("\n")
        value = definition or "0"
    return value


def render(messages: Sequence[Message]) -> str:
    """Return the prompt that the simulated chat template makes of the messages."""
    prompt = "".join(f"{message['role']}: \n{message['content']}\n\n" for message in messages)
    if messages[-1]["role"] == "user":
        prompt += "assistant: \n"
    return prompt


def count_tokens(text: str) -> int:
    return sum(map(text.count, _TOKEN_MARKS))


def common_prefix_length(one: str, other: str) -> int:
    """Return how many characters two texts share at their start. It halves the range, since prompts are long."""
    low = 0
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


class _SkipWaits(selectors.SelectSelector):
    """Makes an event loop move the simulated clock forward, where it would wait."""

    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__()
        self._accelerator = accelerator

    def select(self, timeout: float | None = None) -> list[Any]:
        self._accelerator.now_s += timeout or 0
        return []


class Worker:
    """Carries out runs on a simulated accelerator, in this process."""

    def __init__(self, accelerator: Accelerator, loop: asyncio.AbstractEventLoop, folder: Path) -> None:
        self._accelerator = accelerator
        self._loop = loop
        self._folder = folder

    def carry_out(self, run: Run) -> list[pb.Sample]:
        """Return the samples of one run."""
        samples: list[pb.Sample] = []
        assignment = Assignment(
            run=run,
            cell=self._accelerator.cell,
            target=Target(""),
            pids=[],
            cache_dir=self._folder,
            scratch=self._folder,
        )
        self._loop.run_until_complete(measure.measure(assignment, Chain(None), "", samples.append))
        for sample in samples:
            sample.run_id = run.id
        return samples


@contextlib.contextmanager
def worker_on(accelerator: Accelerator) -> Iterator[Worker]:
    """Yield a worker whose backend is the accelerator. While it is open, `time.monotonic` gives the simulated time."""

    @contextlib.asynccontextmanager
    async def connect(_: Target) -> AsyncIterator[Accelerator]:
        yield accelerator

    @contextlib.asynccontextmanager
    async def two_callers(backend: Any, *_: object) -> AsyncIterator[Callers]:
        yield Callers([Raw(backend), Raw(backend)])  # as through contenox, where each takes a new-session turn

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(asyncio.SelectorEventLoop(_SkipWaits(accelerator))) as loop,
        mock.patch.multiple(time, monotonic=lambda: accelerator.now_s),
        mock.patch.multiple(measure, connect=connect),
        mock.patch.multiple(attempt, callers_for=two_callers),
    ):
        yield Worker(accelerator, loop, Path(folder))
