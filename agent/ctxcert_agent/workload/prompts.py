"""The prompts of one tier, sized so that each kind of turn fills it."""

import bisect
import itertools
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from ctxcert.v1.policy_pb2 import Workload
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, PROBE_KIND_TWO_STEP
from ctxcert_agent.failure import Failure
from ctxcert_agent.workload import code, probes
from ctxcert_agent.workload.token_counter import NONCE_DIGITS, PAD, TokenCounter, is_clean_break

# No backend can be told to ignore the end of an answer through contenox, so the task has to run long.
_TASK = "Explain every function above in detail, one paragraph each."
_SUFFIXES = 4
_CLOSE_ENOUGH_TOKENS = 10
PRIMING = "Reply with the word OK only."


@dataclass(frozen=True)
class Text:
    text: str
    tokens: int


@dataclass(frozen=True)
class Document:
    body: Text
    facts: list[probes.Planted]
    question_tokens: int


def new_nonce(digits: int = NONCE_DIGITS) -> str:
    """Never seeded, since a backend's cache outlives a run. Digits make the same number of tokens each time."""
    return str(10 ** (digits - 1) + secrets.randbelow(9 * 10 ** (digits - 1)))


class Lines:
    """The first lines of an endless source, drawn as they are needed."""

    def __init__(self, source: Iterator[str]) -> None:
        self._source = (line for block in source for line in block.splitlines(keepends=True))
        self._lines: list[str] = []

    def first(self, count: int) -> list[str]:
        self._lines += itertools.islice(self._source, max(0, count - len(self._lines)))
        return self._lines[:count]


class Prompts:
    """Everything is sized before the first turn, because on some backends a count empties the cache.

    The stable context of the timed turns is the start of the first probe document, and that of the history
    turns is a shorter start. A backend with a prefix cache thus reads a tier's text only once.
    """

    def __init__(self, ruler: TokenCounter, workload: Workload, seed: str, window: int, source: Iterator[str]) -> None:
        self._ruler = ruler
        self._workload = workload
        self._seed = seed
        self._filler = Lines(source)
        self._window = window
        self.documents: dict[int, Document] = {}

    @property
    def estimated(self) -> bool:
        return self._ruler.estimated

    async def size(self, added_tokens: int, documents: set[int], timed: bool) -> None:
        ruler, workload = self._ruler, self._workload
        self.template_tokens, self.added_tokens = await ruler.frame(), added_tokens
        self.frame_tokens = self.template_tokens + added_tokens
        self.priming = Text(PRIMING, await ruler.tokens(PRIMING))
        # The margin covers the token or two by which counts of parts may differ from that of the whole.
        self.prompt_tokens = self._window - workload.output_tokens - max(16, self._window // 256)
        room = self.prompt_tokens - self.frame_tokens
        layouts = {index: await self._document(index, room) for index in sorted(documents | {0})}
        if not timed:
            return
        self._pad_tokens = await ruler.pad_tokens()
        self.turn_frame_tokens = await ruler.turn_frame()
        self._suffixes = itertools.cycle([await self._suffix(index) for index in range(_SUFFIXES)])
        exchange = workload.suffix_tokens + workload.output_tokens + self.turn_frame_tokens
        history = (workload.history_turns - 1) * exchange + workload.suffix_tokens
        self.timed = await self._start_of(layouts[0], room - workload.suffix_tokens)
        self.history = await self._start_of(layouts[0], room - history)

    def suffix(self, at_least_tokens: int = 0) -> Text:
        """New text that opens with a random number, so that none of it is cached."""
        base = next(self._suffixes)
        wanted = max(at_least_tokens, self._workload.suffix_tokens)
        pads = max(0, int((wanted - base.tokens) / self._pad_tokens))
        return Text(_suffix_text(new_nonce(6), base.text + PAD * pads), base.tokens + round(pads * self._pad_tokens))

    async def _suffix(self, index: int) -> Text:
        lines = Lines(code.functions(f"{self._workload.seed} suffix {index}"))

        async def cost(count: int) -> int:
            return await self._ruler.tokens(_suffix_text("777777", "".join(lines.first(count))))

        count = await _most_that_fit(cost, self._workload.suffix_tokens)
        return Text("".join(lines.first(count)), await cost(count))

    async def _document(self, index: int, room: int) -> list[tuple[str, bool]]:
        """Size a probe document, and give its layout: each item, and whether it is planted."""
        facts = probes.choose_facts(f"{self._seed} {index}")
        passages = probes.passages(facts)
        question_tokens = await self._ruler.tokens(facts[0].question(PROBE_KIND_TWO_STEP))
        planted_tokens = await self._ruler.tokens("".join(passages))
        if planted_tokens + question_tokens > room:
            message = f"a window of {self._window} has no room for the probes; use a larger first tier"
            raise Failure(ERROR_KIND_SETUP, message)

        async def cost(count: int) -> int:
            return planted_tokens + await self._ruler.tokens("".join(self._filler.first(count)))

        lines = self._filler.first(await _most_that_fit(cost, room - question_tokens))
        layout = [(line, False) for line in lines]
        for position, passage in reversed(list(zip(_positions(lines, facts), passages, strict=True))):
            layout.insert(position, (passage, True))
        body = Text("".join(text for text, _ in layout), await cost(len(lines)))
        self.documents[index] = Document(body, facts, question_tokens)
        return layout

    async def _start_of(self, layout: list[tuple[str, bool]], tokens: int) -> Text:
        async def cost(count: int) -> int:
            # Counted apart, so that the filler's pieces are those of every other document.
            filler = "".join(text for text, planted in layout[:count] if not planted)
            facts = "".join(text for text, planted in layout[:count] if planted)
            return await self._ruler.tokens(filler) + await self._ruler.tokens(facts)

        count = await _most_that_fit(cost, tokens, len(layout))
        return Text("".join(text for text, _ in layout[:count]), await cost(count))


def _suffix_text(tag: str, source: str) -> str:
    return f"{tag}:\n{source}{_TASK}"


def _positions(lines: list[str], facts: list[probes.Planted]) -> list[int]:
    """For each fact the line to stand before: the first clean break near its depth."""
    breaks = [i for i in range(1, len(lines)) if is_clean_break(lines[i - 1], lines[i])]
    reach = max(8, len(lines) // 50)
    positions = []
    for fact in facts:
        ideal = round(fact.depth * len(lines))
        after = bisect.bisect_left(breaks, ideal)
        near = [i for i in (0, *breaks[max(0, after - 1) : after + 1], len(lines)) if abs(i - ideal) <= reach]
        positions.append(min(near, key=lambda i: abs(i - ideal), default=ideal))
    return sorted(positions)


async def _most_that_fit(cost: Callable[[int], Awaitable[int]], tokens: int, most: float = math.inf) -> int:
    """A count of items whose cost is just within `tokens`, by interpolation, since each try may be a turn."""
    low, low_cost = 0, await cost(0)
    high, per_item = most + 1, 12.0
    while high - low > 1 and tokens - low_cost > _CLOSE_ENOUGH_TOKENS:
        count = int(min(max(low + 1, low + (tokens - low_cost) // per_item), high - 1))
        count_cost = await cost(count)
        per_item = max(1.0, (count_cost - low_cost) / (count - low))
        if count_cost <= tokens:
            low, low_cost = count, count_cost
        else:
            high = count
        if low > 4 * tokens:
            raise Failure(ERROR_KIND_SETUP, "the backend's token count does not grow with the prompt")
    return low
