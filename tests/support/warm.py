"""Starts `ctxcert` and its workers without the wait for their imports, which is most of what a short test costs.

Two servers (warm_server.py) import the command and the worker once. A small program (warm_launcher.py) takes the place
of the process, and has a server fork the real one. In a forked command, `sys.executable` is a script that sends
`-m ctxcert_agent.worker` the same way, and everything else to Python. The product knows nothing of this.

A forked process is not the child of whoever started it, and has its modules loaded already. So a test about signals,
process trees, users or imports needs a real process.
"""

import atexit
import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

HERE = Path(__file__).parent
# Python or a library reads these at start-up, and a forked process is past that.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "GRPC_", "SSL_")
# The variables as they were before any test changed them.
_SERVER_ENVIRONMENT = {
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # as the command sets it, before it imports grpcio
    "GRPC_VERBOSITY": "NONE",
    **os.environ,
    "SSL_CERT_FILE": os.devnull,
    "OPENBLAS_NUM_THREADS": "1",  # sqlite-utils imports numpy where it is installed, and that would start threads
}
_starting = threading.Lock()


def can_run_with(environment):
    """Return whether a forked process would behave as a real one does in this environment."""
    return all(
        value == _SERVER_ENVIRONMENT.get(name) for name, value in environment.items() if name.startswith(_READ_AT_START)
    )


def command():
    """Return the words that take the place of `ctxcert` on a command line. The first call starts the servers."""
    with _starting:
        return _start_servers()


def descendants(pid):
    """Return all that a process has started. What was forked for a launcher counts as that launcher's child."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        found += psutil.Process(pid).children()
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        forked = (_folder() / f"{pid}.pid").readlink()
        found.append(psutil.Process(int(forked.name)))
    for child in list(found):
        found += descendants(child.pid)
    return found


@functools.cache
def _folder():
    folder = Path(tempfile.mkdtemp(prefix="warm-", dir="/tmp"))  # the path of a socket may not be long
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _start_servers():
    folder = _folder()
    python = folder / "python"
    python.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *"-m ctxcert_agent.worker"*) exec {shlex.join(_launcher(folder / "worker"))} "$@";; esac\n'
        f'exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)

    servers = [_start_server("command", folder / "command", python), _start_server("worker", folder / "worker")]
    for server in servers:
        assert server.stdout.readline() == "ready\n", server.stderr.read()
    return _launcher(folder / "command")


def _start_server(*arguments):
    # Pipes, so that sys.stdout and sys.stderr are set up as they are in a process whose output is captured.
    server = subprocess.Popen(
        [sys.executable, "-P", HERE / "warm_server.py", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=_SERVER_ENVIRONMENT,
        cwd="/",
    )
    atexit.register(server.terminate)
    return server


def _launcher(address):
    return [sys.executable, "-I", "-S", str(HERE / "warm_launcher.py"), str(address)]
