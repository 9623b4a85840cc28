"""The process that carries out one run: its assignment on stdin, its samples on stdout.

It is started afresh for each run and never loads grpcio, whose threads disturb both timing and child
processes. When stdin closes it stops, and ends everything that it started.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import sys

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_agent.worker.assignment import Assignment, to_line
from ctxcert_agent.worker.measure import carry_out

_LONGEST_ASSIGNMENT_BYTES = 16 << 20


async def _serve() -> None:
    """Read one assignment and carry it out, until it is done, stdin closes or SIGTERM arrives."""
    loop = asyncio.get_running_loop()
    stdin = asyncio.StreamReader(limit=_LONGEST_ASSIGNMENT_BYTES)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    line = await stdin.readline()
    if not line:
        return
    assignment = Assignment.from_line(line)

    work = asyncio.create_task(carry_out(assignment, _send_sample))
    stdin_closed = asyncio.create_task(stdin.read())
    stdin_closed.add_done_callback(lambda _: work.cancel())
    loop.add_signal_handler(signal.SIGTERM, work.cancel)
    await asyncio.wait([work])
    shutil.rmtree(assignment.scratch, ignore_errors=True)  # an agent that was killed cannot do it

    error = None if work.cancelled() else work.result()
    _send(AgentMessage(run_end=RunEnd(run_id=assignment.run.id, error=error)))


def _send_sample(sample: Sample) -> None:
    _send(AgentMessage(sample=sample))


def _send(message: AgentMessage) -> None:
    with contextlib.suppress(BrokenPipeError):  # the agent is gone, so stdin closes next
        os.write(sys.stdout.fileno(), to_line(message))


if __name__ == "__main__":
    asyncio.run(_serve())
    os._exit(0)  # the next run waits for this, and tidying up the interpreter takes longer than a short turn
