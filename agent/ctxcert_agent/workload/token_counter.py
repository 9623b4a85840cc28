"""Token counts for pieces of a prompt, by the backend's own tokenizer and template."""

import asyncio
import math
from collections.abc import Iterator, Sequence

from ctxcert.text.units import format_ms
from ctxcert.v1.sample_pb2 import ERROR_KIND_TIMEOUT
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.cache import Cache
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.reply import Message

NONCE_DIGITS = 12
PAD = "# todo\n"
_PIECE_CHARS = 800  # about 300 tokens, so that a piece fits the smallest window
_GUESSED_CHARS_PER_TOKEN = 2.8  # on the dense side for code: a guess should not overflow


def stable_context(nonce: str, body: str) -> str:
    """The nonce comes first: a cache can serve nothing that stands after it."""
    return f"# {nonce}\n\n{body}# end"


def is_clean_break(before: str, after: str) -> bool:
    """Tokens do not span a blank line that is followed by an unindented one, so counts add up there."""
    return before.isspace() and not after[0].isspace()


class TokenCounter:
    """Where a count costs a turn, text is counted in short pieces and each piece once.

    That is cheap, it cannot overflow a window, and a server that cuts long prompts still counts short ones
    rightly, which is how the cut is found.
    """

    def __init__(self, backend: Backend, cache: Cache, limit_ms: float) -> None:
        self._limit_ms = min(limit_ms, backend.load_limit_ms)
        self._backend = backend
        self._cache = cache
        self.estimated = False

    async def frame(self) -> int:
        """What surrounds the body and the user's text: the template, the nonce and the closing line."""
        return await self._count("") - 1

    async def turn_frame(self) -> int:
        """What the template adds for each further exchange."""
        more = (Message(role="assistant", content="?"), Message(role="user", content="?"))
        return await self._count("", more) - await self._count("") - 2

    async def pad_tokens(self) -> float:
        """What one PAD costs among others."""
        return await self.tokens(PAD * 8) / 8

    async def tokens(self, text: str) -> int:
        empty = await self._count("")
        pieces = [text] if self._backend.counts_for_free else _pieces(text)
        return sum([await self._count(piece) - empty for piece in pieces])

    async def _count(self, body: str, more: Sequence[Message] = ()) -> int:
        system = stable_context("7" * NONCE_DIGITS, body)
        messages = [Message(role="system", content=system), Message(role="user", content="?"), *more]
        key = repr(messages)
        if (count := self._cache.get(key)) is None:
            count = "" if self.estimated else str(await self._ask(messages) or "")
            self._cache.put(key, count)
        if count:
            return int(count)
        self.estimated = True
        return sum(5 + math.ceil(len(message["content"]) / _GUESSED_CHARS_PER_TOKEN) for message in messages)

    async def _ask(self, messages: Sequence[Message]) -> int | None:
        try:
            async with asyncio.timeout(self._limit_ms / 1000):
                return await self._backend.count(messages)
        except TimeoutError:
            message = f"a short prompt got no answer within {format_ms(self._limit_ms)}"
            raise Failure(ERROR_KIND_TIMEOUT, message) from None


def _pieces(text: str) -> Iterator[str]:
    """Cut from the front, so that two texts with the same start share their pieces."""
    piece, previous = "", ""
    for line in text.splitlines(keepends=True):
        clean = is_clean_break(previous, line)
        if len(piece) >= (_PIECE_CHARS * 3 // 4 if clean else _PIECE_CHARS):
            yield piece
            piece = ""
        piece, previous = piece + line, line
    if piece:
        yield piece
