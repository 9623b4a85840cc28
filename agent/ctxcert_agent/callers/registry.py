"""The callers of a target's route."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ctxcert_agent.backends.base import Backend
from ctxcert_agent.callers.acp import Acp
from ctxcert_agent.callers.base import Caller
from ctxcert_agent.callers.contenox import Contenox
from ctxcert_agent.callers.one_shot import OneShot
from ctxcert_agent.callers.raw import Raw
from ctxcert_agent.tap import Tap


@dataclass(frozen=True)
class Callers:
    all: list[Caller]  # the first is the one that is judged; each of them takes a new-session turn
    added_text: str = ""  # what they put in the system message beside the stable context


@contextlib.asynccontextmanager
async def callers_for(backend: Backend, scratch: Path) -> AsyncIterator[Callers]:
    program = backend.target.contenox
    async with contextlib.AsyncExitStack() as stack:
        if program is None:
            callers = Callers([Raw(backend)])
        else:
            tap = await stack.enter_async_context(Tap(backend.endpoint, backend.new_decoder))
            contenox = Contenox(program, scratch, backend.route(tap.address), backend.model)
            await contenox.set_up()
            callers = Callers([Acp(contenox, tap), OneShot(contenox, tap)])
        for caller in callers.all:
            stack.push_async_callback(caller.close)
        yield callers
