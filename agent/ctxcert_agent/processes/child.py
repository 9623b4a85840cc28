"""Running contenox as a child process that never outlives its use."""

import asyncio
import contextlib
import functools
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from pathlib import Path

from ctxcert import limits
from ctxcert.v1.sample_pb2 import ERROR_KIND_CALLER, ERROR_KIND_SETUP
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes import privileges

_COMMAND_LIMIT_S = 60
_STOP_LIMIT_S = 2
_READ_BYTES = 64 * 2**10
_STDERR_TAIL_BYTES = 4096


class Child:
    """A running child process, with the end of what it wrote to stderr."""

    def __init__(self, process: Process) -> None:
        assert process.stdout
        self.process = process
        self.stdout = process.stdout
        self.expect_answer()
        self._stderr_tail = b""
        self._drain = asyncio.create_task(self._drain_stderr())

    def expect_answer(self) -> None:
        """Count the output afresh from here. `read` and `read_line` raise Failure once it is past the limits."""
        self._allowance = Allowance("contenox's output", ERROR_KIND_CALLER)

    async def read(self) -> bytes:
        """Return the next bytes of stdout, or none at its end."""
        data = await self.stdout.read(_READ_BYTES)
        self._allowance.spend(len(data), pieces=1)
        return data

    async def read_line(self) -> bytes:
        """Return the next line of stdout, or nothing at its end."""
        try:
            line = await self.stdout.readline()
        except ValueError:  # the line alone is past the limit
            self._allowance.spend(limits.ANSWER_BYTES + 1)
            raise
        self._allowance.spend(len(line), pieces=1)
        return line

    async def _drain_stderr(self) -> None:
        """Keep reading stderr. contenox logs the whole conversation there, and blocks if nobody reads it."""
        assert self.process.stderr
        while data := await self.process.stderr.read(_READ_BYTES):
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]

    async def last_words(self) -> str:
        """Wait for the process to exit, and return why it did. Log lines are left out: they may quote the prompt."""
        status = await self.process.wait()
        await asyncio.wait([self._drain], timeout=1)
        lines = self._stderr_tail.decode(errors="replace").splitlines()
        errors = [line for line in lines if line.lower().startswith(("error", "panic", "fatal"))]
        return errors[-1] if errors else f"exit status {status}"

    async def stop(self) -> None:
        """Kill the process, and wait briefly for it to end."""
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        if self.process.stdin:
            self.process.stdin.close()
        # asyncio sees a process end only when its pipes are closed, and a grandchild could hold those open.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_LIMIT_S):
                while await self.stdout.read(_READ_BYTES):
                    pass
                await self.process.wait()
        self._drain.cancel()


def environment(home: Path) -> dict[str, str]:
    """Return a bare environment for a child, without the operator's keys, proxies and CONTENOX_ settings."""
    return {"HOME": str(home), "PATH": os.environ.get("PATH", os.defpath), "NO_COLOR": "1"}


async def start(argv: Sequence[str | Path], cwd: Path, env: dict[str, str], talk: bool = False) -> Child:
    """Start a program without capabilities. With `talk`, its stdin is a pipe that we can write to."""
    spawn = functools.partial(
        asyncio.create_subprocess_exec,
        *argv,
        cwd=cwd,
        env=env,
        stdin=PIPE if talk else DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        limit=limits.ANSWER_BYTES,
        preexec_fn=privileges.dropper(cwd),
    )
    try:
        try:
            return Child(await spawn())
        except PermissionError:
            if sys.platform != "linux":
                raise
        # The program may lie in another user's home, which only the agent's capabilities open.
        program = os.open(argv[0], os.O_PATH)
        try:
            return Child(await spawn(executable=f"/proc/self/fd/{program}", pass_fds=[program]))
        finally:
            os.close(program)
    except PermissionError as error:
        advice = f"its mode must let user {os.geteuid()} run it, since it gets none of the agent's capabilities"
        raise Failure(ERROR_KIND_SETUP, f"cannot start {argv[0]}: {error.strerror}; {advice}") from None
    except OSError as error:
        raise Failure(ERROR_KIND_SETUP, f"cannot start {argv[0]}: {error.strerror}") from None


async def output_of(argv: Sequence[str | Path], cwd: Path, env: dict[str, str]) -> str:
    """Run a command that must succeed, and return its stdout."""
    command = " ".join(str(word) for word in argv[:3])
    child = await start(argv, cwd, env)
    output = bytearray()
    try:
        async with asyncio.timeout(_COMMAND_LIMIT_S):
            while data := await child.read():
                output += data
            status = await child.process.wait()
            if status != 0:
                raise Failure(ERROR_KIND_SETUP, f"`{command}` failed: {await child.last_words()}")
    except TimeoutError:
        raise Failure(ERROR_KIND_SETUP, f"`{command}` did not end within {_COMMAND_LIMIT_S} s") from None
    finally:
        await child.stop()
    return output.decode(errors="replace")
