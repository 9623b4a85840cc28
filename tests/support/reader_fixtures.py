import contextlib
import fcntl
import io
import runpy
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.tools import need

CLIENTS = Path(__file__).parents[2] / "clients"


class Said(NamedTuple):
    tokens: int
    state: str
    reason: str
    latency: str


def go(*arguments):
    """One at a time, or with a cold cache each test process would compile gRPC for itself."""
    with (CLIENTS / "go" / "example" / "main.go").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([need("go"), *arguments], cwd=CLIENTS / "go", check=True)


def said(output, status):
    first, *rest = output.splitlines()
    tokens, state, reason = first.split(" ", 2)
    assert status == (0 if int(tokens) else 1)
    return Said(int(tokens), state.rstrip(":"), reason, "".join(rest))


def arguments(options):
    return [f"--{name}={value}" for name, value in ({"digest": "00", "backend": "llama-server"} | options).items()]


@pytest.fixture(scope="session")
def python_reader():
    """Each client is driven through its example, so those are known to run."""
    main = runpy.run_path(str(CLIENTS / "python" / "example.py"))["main"]

    def ask(**options):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(arguments(options))
        return said(output.getvalue(), status)

    return ask


@pytest.fixture(scope="session")
def go_reader(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "example"
    go("build", "-buildvcs=false", "-o", program, "./example")

    def ask(**options):
        done = subprocess.run([program, *arguments(options)], stdout=subprocess.PIPE, text=True, timeout=60)
        return said(done.stdout, done.returncode)

    return ask


@pytest.fixture(params=["python_reader", "go_reader"])
def reader(request):
    return request.getfixturevalue(request.param)
