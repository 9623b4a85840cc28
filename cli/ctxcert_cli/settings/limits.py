"""The values that keep contenox's requests, and the answers to them, inside a window.

contenox holds its own estimate of a request to `token_limit`, and adds the output on top. The estimate is the
characters of the messages and the tool definitions, divided by four.
"""

from dataclasses import dataclass

from ctxcert.facts import text_of
from ctxcert.v1.record_pb2 import AgentResult, Record
from ctxcert_agent.callers.generations import V0, V1, Generation, generation_of

CHARS_PER_ESTIMATE = 4
USUAL_CHARS_PER_TOKEN = 2.0  # covers dense code and ordinary JSON; docs/reference/settings.md has the figures

_TEMPLATE_TOKENS = 64  # what a chat template adds to a short conversation
_OUTPUT_SHARE = 8  # an eighth of the window, which is also what contenox reserves when it has no cap
_STOCK_MAX_TOKENS = 16384
_STOCK_READ_BYTES = 131072
_LEAST_ROOM_CHARS = 2000  # with less, an agent cannot even read a short file
_USEFUL_ROOM_CHARS = 16000


@dataclass(frozen=True)
class AgentSize:
    """What a contenox agent's tool definitions and system prompt take of each request."""

    tokens: int
    estimate: int  # contenox's own
    measured: bool = False


# By the generation's version. Each is the request for "hello" from an editor that offers files and a terminal.
_STOCK_AGENTS = {
    V0.version: AgentSize(tokens=4300, estimate=3900),
    V1.version: AgentSize(tokens=10000, estimate=9000),
}


@dataclass(frozen=True)
class Limits:
    window: int
    generation: Generation
    agent: AgentSize
    chars_per_token: float  # the densest text that is allowed for
    token_limit: int
    max_tokens: int

    @property
    def room_chars(self) -> int:
        """The length of conversation that contenox accepts beside the agent's tools and system prompt."""
        return max(self.token_limit - self.agent.estimate, 0) * CHARS_PER_ESTIMATE

    @property
    def agent_fits(self) -> bool:
        return self.room_chars >= _LEAST_ROOM_CHARS

    @property
    def read_bytes(self) -> int:
        """The most that one read of a file returns. It is a third of the room, so that the turn survives it."""
        room_chars = self.room_chars if self.agent_fits else self.token_limit * CHARS_PER_ESTIMATE
        return min(room_chars // 3, _STOCK_READ_BYTES)

    @property
    def chars_per_token_without_tools(self) -> float:
        """The densest text that fits in a call without tools, where the conversation may take the whole limit."""
        return self.token_limit * CHARS_PER_ESTIMATE / _prompt_tokens(self.window, self.max_tokens)


def generation_in(record: Record) -> Generation:
    """Return the generation of contenox that a record was measured through."""
    backend = text_of(record.cell.facts, "backend") or ""
    if backend == "modeld":
        return V0
    return generation_of(text_of(record.cell.facts, "contenox_version") or "", backend)


def limits_of(record: Record, generation: Generation, chars_per_token: float | None = None) -> Limits:
    """Return the limits for a record's certified context. Every command gets its values from here."""
    window = record.certified_context
    agent = next((tier.agent for tier in record.tiers if tier.tokens == window and tier.HasField("agent")), None)
    if generation != generation_in(record):
        agent = None  # the other generation has other tools
    return limits_for(window, generation, measured=agent, chars_per_token=chars_per_token)


def limits_for(
    window: int, generation: Generation, *, measured: AgentResult | None = None, chars_per_token: float | None = None
) -> Limits:
    """Return the limits for a window.

    `measured` is the agent that the window was certified with, if it was with one.
    A `chars_per_token` that is given holds for every call, even if the agent then has no room.
    """
    density = chars_per_token or USUAL_CHARS_PER_TOKEN
    agent = _agent_size(generation, measured, density)
    max_tokens = min(window // _OUTPUT_SHARE, _STOCK_MAX_TOKENS)
    prompt_tokens = _prompt_tokens(window, max_tokens)

    # The routing call has no tools, so all of its limit may be dense text.
    without_tools = _estimate_of(prompt_tokens, density)
    with_tools = agent.estimate + _estimate_of(prompt_tokens - agent.tokens, density)
    if (with_tools - agent.estimate) * CHARS_PER_ESTIMATE < _LEAST_ROOM_CHARS:
        token_limit = min(without_tools, agent.estimate)  # this agent is refused, and a smaller one gets what is safe
    elif chars_per_token is None:
        # In a small window, the limit without tools would refuse even "hello" to an agent that fits.
        with_useful_room = agent.estimate + _USEFUL_ROOM_CHARS // CHARS_PER_ESTIMATE
        token_limit = min(with_tools, max(without_tools, with_useful_room))
    else:
        token_limit = min(with_tools, without_tools)
    return Limits(
        window=window,
        generation=generation,
        agent=agent,
        chars_per_token=density,
        token_limit=max(token_limit, 1),  # contenox reads 0 as no limit
        max_tokens=max_tokens,
    )


def _agent_size(generation: Generation, measured: AgentResult | None, chars_per_token: float) -> AgentSize:
    """Return the agent's size. contenox's estimate of it is the same under every tokenizer and template."""
    stock = _STOCK_AGENTS[generation.version]
    if measured is None:
        return stock
    # For another agent that estimate is not known. Taking its text for dense gives the lower limit.
    estimate = stock.estimate if measured.stock else _estimate_of(measured.fixed_tokens, chars_per_token)
    return AgentSize(measured.fixed_tokens, estimate=estimate, measured=True)


def _prompt_tokens(window: int, max_tokens: int) -> int:
    return max(window - max_tokens - _TEMPLATE_TOKENS, 1)


def _estimate_of(tokens: int, chars_per_token: float) -> int:
    """Return what contenox makes of this many real tokens of such text."""
    return int(tokens * chars_per_token / CHARS_PER_ESTIMATE)
