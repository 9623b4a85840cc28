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
_STDERR = 2


async def supervise(assignment: Assignment, on_sample: OnSample, stop: asyncio.Event) -> RunEnd:
    """Run a worker, pass on its samples and return the run's end. Closing the worker's stdin tells it to stop."""
    # A session of its own keeps the terminal's Ctrl-C away from contenox, where it would look like a failed turn.
    # -P keeps the working directory off its import path.
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "ctxcert_agent.worker", stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    assert worker.stdin
    assert worker.stdout
    stdin = worker.stdin
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: stdin.close())
    try:
        stdin.write(assignment.to_line())
        async for line in worker.stdout:
            if not line.endswith(b"\n"):  # the worker died while writing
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
    """Give the worker time to exit, and then kill whatever is left of its process group."""
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.wait(), _GRACE_S)
    finally:
        _kill_group(worker)
    await worker.wait()


def _kill_group(leader: Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)


async def run_command(argv: Sequence[str], limit_s: float) -> str | None:
    """Run an operator's command, and return what went wrong or None.

    Its output goes to our log. If it exits in time, whatever it has started is left running.
    """
    try:
        command = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=_STDERR, start_new_session=True)
    except OSError as error:
        return f"{argv[0]} could not be started: {error.strerror}"
    try:
        status = await asyncio.wait_for(command.wait(), limit_s)
    except TimeoutError:
        return f"did not end within {limit_s:.0f} s"
    finally:
        if command.returncode is None:
            _kill_group(command)
            await command.wait()
    if status != 0:
        return f"ended with status {status}"
    return None
