"""Starting a worker or an operator's command, and making sure that nothing of it remains."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Awaitable, Callable, Sequence

from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, Error, Sample
from ctxcert_agent.worker.assignment import Assignment, from_line

OnSample = Callable[[Sample], Awaitable[None]]
_GRACE_S = 10


async def supervise(assignment: Assignment, on_sample: OnSample, stop: asyncio.Event) -> RunEnd:
    # A session of its own keeps the terminal's Ctrl-C away from contenox, where it would look like a failed turn.
    # -P keeps the working directory off its import path.
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "ctxcert_agent.worker.__main__", stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    assert worker.stdin
    assert worker.stdout
    stdin = worker.stdin
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: stdin.close())
    try:
        stdin.write(assignment.to_line())
        async for line in worker.stdout:
            if not line.endswith(b"\n"):
                break
            message = from_line(line)
            if message.HasField("run_end"):
                return message.run_end
            await on_sample(message.sample)
    finally:
        stopping.cancel()
        stdin.close()
        await _reap(worker)
    died = Error(kind=ERROR_KIND_SETUP, message=f"the worker process ended with status {worker.returncode}")
    return RunEnd(run_id=assignment.run.id, error=died)


async def _reap(worker: Process) -> None:
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.wait(), _GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    await worker.wait()


async def run_command(argv: Sequence[str], limit_s: float) -> str | None:
    """What went wrong, if anything. Its output goes to our log, and what it leaves running on success is its own."""
    try:
        command = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=2, start_new_session=True)
    except OSError as error:
        return f"{argv[0]} could not be started: {error.strerror}"
    try:
        status = await asyncio.wait_for(command.wait(), limit_s)
    except TimeoutError:
        return f"did not end within {limit_s:.0f} s"
    finally:
        if command.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(command.pid, signal.SIGKILL)
            await command.wait()
    return f"ended with status {status}" if status else None
