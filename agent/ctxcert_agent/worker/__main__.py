"""The process that carries out one run: its assignment on stdin, its samples on stdout.

It is started afresh for each run and never loads grpcio, whose threads disturb both timing and child
processes. When stdin closes it stops, and ends everything that it started.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import sys
from collections.abc import Callable

from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_agent.backends.registry import connect
from ctxcert_agent.cache import Cache
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.callers.registry import callers_for
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.wire.redact import api_key, without_key, without_quotes
from ctxcert_agent.worker.assignment import Assignment, to_line
from ctxcert_agent.worker.steps import Steps, busy_limit_ms, wait_until_idle
from ctxcert_agent.workload import code
from ctxcert_agent.workload.own_code import read_code
from ctxcert_agent.workload.prompts import Prompts
from ctxcert_agent.workload.token_counter import TokenCounter

_SHORT_PROMPT_TOKENS = 512
_TIMED = {pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY, pb.TURN_KIND_NEW_SESSION}


async def measure(assignment: Assignment, chain: Chain, own_code: str, emit: Callable[[pb.Sample], None]) -> None:
    run, cell = assignment.run, assignment.cell
    async with connect(assignment.target) as backend:
        await wait_until_idle(backend, busy_limit_ms(run))
        window = await backend.begin(run.tier_tokens)
        if not window or not 0 < run.tier_tokens - window <= RESERVE_TOKENS:
            window = run.tier_tokens  # only contenox's reserve is allowed for; any other shortfall has to show
        ruler = TokenCounter(backend, Cache(assignment.cache_dir / f"counts-{cell.id}.jsonl"), run.untimed_limit_ms)
        version = text_of(cell.facts, "contenox_version")
        async with callers_for(backend, version, chain, assignment.scratch, ruler) as callers:
            if run.short_context:
                window = min(window, _SHORT_PROMPT_TOKENS + callers.added_tokens + run.workload.output_tokens)
            prompts = Prompts(
                ruler,
                run.workload,
                seed=f"{run.workload.seed} {'short' if run.short_context else run.tier_tokens}",
                window=window,
                source=itertools.chain([own_code], code.functions(str(run.workload.seed))),
            )
            timed = any(step.kind in _TIMED for step in run.steps)
            await prompts.size(callers.added_tokens, {step.document for step in run.steps}, timed)
            await backend.release()
            gc.freeze()  # no long collection in the middle of a turn
            with Monitor(assignment.pids, cell.devices) as monitor:
                steps = Steps(run, backend, callers.all, prompts, monitor, emit)
                for step in run.steps:
                    await steps.take(step)


async def carry_out(assignment: Assignment) -> pb.Error | None:
    target, indexes = assignment.target, itertools.count()
    try:
        key, chain = api_key(target), Chain(target.chain)
        own_code = read_code(target.context_dir) if target.context_dir else ""
    except ConfigError as error:
        return Failure(pb.ERROR_KIND_SETUP, str(error)).as_error()

    def discreet(error: pb.Error) -> pb.Error:
        error.message = without_quotes(without_key(error.message, key), chain.text + own_code)
        return error

    def emit(taken: pb.Sample) -> None:
        message = AgentMessage(sample=taken)
        message.sample.run_id, message.sample.index = assignment.run.id, next(indexes)
        if taken.HasField("error"):
            discreet(message.sample.error)
        _send(message)

    try:
        await measure(assignment, chain, own_code, emit)
    except Failure as failure:
        return discreet(failure.as_error())
    return None


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    stdin = asyncio.StreamReader(limit=16 << 20)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    line = await stdin.readline()
    if not line:
        return
    assignment = Assignment.from_line(line)
    work = asyncio.create_task(carry_out(assignment))
    parent = asyncio.create_task(stdin.read())
    parent.add_done_callback(lambda _: work.cancel())
    loop.add_signal_handler(signal.SIGTERM, work.cancel)
    await asyncio.wait([work])
    _send(AgentMessage(run_end=RunEnd(run_id=assignment.run.id, error=None if work.cancelled() else work.result())))


def _send(message: AgentMessage) -> None:
    with contextlib.suppress(BrokenPipeError):  # the agent is gone, and stdin says so next
        os.write(sys.stdout.fileno(), to_line(message))


if __name__ == "__main__":
    asyncio.run(_serve())
    os._exit(0)  # the next run waits for this, and tidying up the interpreter takes longer than a short turn
