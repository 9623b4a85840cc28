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

from google.protobuf import json_format

from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_agent.assignment import Assignment
from ctxcert_agent.backends.registry import connect
from ctxcert_agent.cache import Cache
from ctxcert_agent.callers.registry import callers_for
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.steps import Steps, busy_limit_ms, wait_until_idle
from ctxcert_agent.workload import code
from ctxcert_agent.workload.prompts import Prompts
from ctxcert_agent.workload.ruler import Ruler

_TIMED = {pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY, pb.TURN_KIND_NEW_SESSION}


async def measure(assignment: Assignment, emit: Callable[[pb.Sample], None]) -> None:
    run = assignment.run
    async with connect(assignment.target) as backend:
        await wait_until_idle(backend, busy_limit_ms(run))
        window = await backend.begin(run.tier_tokens)
        async with callers_for(backend, assignment.scratch) as callers:
            prompts = Prompts(
                Ruler(
                    backend,
                    Cache(assignment.cache_dir / f"counts-{assignment.cell.id}.jsonl"),
                    run.untimed_limit_ms,
                ),
                run.workload,
                seed=f"{run.workload.seed} {'short' if run.short_context else run.tier_tokens}",
                window=window if window and 0 < run.tier_tokens - window <= RESERVE_TOKENS else run.tier_tokens,
                source=code.functions(str(run.workload.seed)),
            )
            documents = {step.document for step in run.steps}
            timed = any(step.kind in _TIMED for step in run.steps)
            await prompts.size(callers.added_text, documents, timed)
            await backend.release()
            gc.freeze()  # no long collection in the middle of a turn
            with Monitor(assignment.pids, assignment.cell.devices) as monitor:
                steps = Steps(run, backend, callers.all, prompts, monitor, emit)
                for step in run.steps:
                    await steps.take(step)


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    stdin = asyncio.StreamReader(limit=16 << 20)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    line = await stdin.readline()
    if not line:
        return
    assignment = Assignment.from_line(line)
    indexes = itertools.count()

    def emit(sample: pb.Sample) -> None:
        sample.run_id, sample.index = assignment.run.id, next(indexes)
        _send(AgentMessage(sample=sample))

    work = asyncio.create_task(measure(assignment, emit))
    parent = asyncio.create_task(stdin.read())
    parent.add_done_callback(lambda _: work.cancel())
    loop.add_signal_handler(signal.SIGTERM, work.cancel)
    end = RunEnd(run_id=assignment.run.id)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await work
    except Failure as failure:
        end.error.CopyFrom(failure.as_error())
    _send(AgentMessage(run_end=end))


def _send(message: AgentMessage) -> None:
    with contextlib.suppress(BrokenPipeError):  # the agent is gone, and stdin says so next
        os.write(sys.stdout.fileno(), json_format.MessageToJson(message, indent=None).encode() + b"\n")


if __name__ == "__main__":
    asyncio.run(_serve())
