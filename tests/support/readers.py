"""Asks the Python and the Go client through their example programs, so that those are known to run."""

import contextlib
import fcntl
import io
import runpy
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.tools import need

CLIENTS = Path(__file__).parents[2] / "clients"


class Advice(NamedTuple):
    """What an example program printed."""

    tokens: int
    state: str
    reason: str
    latency: str
    room: str
    age: str


def go(*arguments):
    """Run the go command, one at a time. With a cold cache, each test process would compile gRPC for itself."""
    with (CLIENTS / "go" / "example" / "main.go").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([need("go"), *arguments], cwd=CLIENTS / "go", check=True)


def python_reader():
    """Return a function that runs the Python example, in this process, with the given options."""
    main = runpy.run_path(str(CLIENTS / "python" / "example.py"))["main"]

    def ask(**options):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(_arguments(options))
        return _parse(output.getvalue(), status)

    return ask


def go_reader(folder):
    """Build the Go example in `folder`, and return a function that runs it with the given options."""
    program = folder / "example"
    go("build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "./example")

    def ask(**options):
        done = subprocess.run([program, *_arguments(options)], stdout=subprocess.PIPE, text=True, timeout=60)
        return _parse(done.stdout, done.returncode)

    return ask


def _arguments(options):
    options = {"digest": "00", "backend": "llama-server"} | options
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def _parse(output, status):
    first, *rest = output.splitlines()
    tokens, state, reason = first.split(" ", 2)
    assert status == (0 if int(tokens) else 1)
    return Advice(int(tokens), state.rstrip(":"), reason, "".join(rest[:1]), "".join(rest[1:2]), "".join(rest[2:]))
