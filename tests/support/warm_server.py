"""Imports the product once, and forks a process for each launcher: `warm_server.py command|worker SOCKET [PYTHON]`.

The forked process runs the real entry point, and only the imports are spared. PYTHON is what it starts workers with.
The server ends when its stdin closes. See warm.py for the whole picture.
"""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import pkgutil
import re
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil

PACKAGES = ["ctxcert", "ctxcert_agent", "ctxcert_aggregator", "ctxcert_cli"]
# Not imported ahead: the demo's libraries start threads, and runpy wants to load a __main__ itself.
NOT_AHEAD = {"demo", "__main__"}
WORKER = "ctxcert_agent.worker"
# A module that draws an id for its process as it is imported is loaded again after the fork, to draw a new one.
DRAWS_AN_ID = re.compile(r"^\w[^=\n(]* = .*\b(uuid|secrets|urandom|getpid)\b", re.MULTILINE)
loaded_again = []


def import_command():
    for name in PACKAGES:
        package = importlib.import_module(name)
        for found in pkgutil.walk_packages(package.__path__, f"{name}."):
            if NOT_AHEAD.isdisjoint(found.name.split(".")):
                module = importlib.import_module(found.name)
                if DRAWS_AN_ID.search(Path(module.__file__).read_text()):
                    loaded_again.append(module)


def run_command(arguments):
    """Do what the installed `ctxcert` script does."""
    for module in loaded_again:
        importlib.reload(module)
    from ctxcert_cli.main import main

    script = str(Path(sys.executable).with_name("ctxcert"))
    sys.orig_argv = [sys.executable, script, *arguments]
    sys.executable = sys.argv[3]
    sys.argv = [script, *arguments]
    sys.exit(main())


def import_worker():
    """Import what a real worker imports and no more, so that grpcio stays out of it here too."""
    runpy.run_module(WORKER, run_name="not_main")


def run_worker(arguments):
    """Do what `python -m MODULE ...` does."""
    module, *rest = arguments[arguments.index("-m") + 1 :]
    sys.argv = [module, *rest]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def reap_children(_number, _frame):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG) != (0, 0):
            pass


def accept_launcher(listener):
    """Fork for each launcher that connects. Return its connection, in the forked process only."""
    signal.signal(signal.SIGCHLD, reap_children)
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in readable:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def fork_program(connection):
    """Fork a process in the launcher's image. Return its arguments, in that process only."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as file:
        request = marshal.load(file)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)

    os.setsid()
    pid = os.fork()
    if pid:
        try:
            watch_program(pid, request["pid"], connection)
        finally:
            os._exit(0)

    connection.close()
    os.chdir(request["directory"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    return request["arguments"]


def watch_program(pid, launcher_pid, connection):
    """Tell the launcher the program's pid and then its exit status. Once the launcher is gone, kill what is left."""
    pid_file = Path(sys.argv[2]).with_name(f"{launcher_pid}.pid")  # for warm.descendants

    def end_with_launcher():
        with contextlib.suppress(OSError):
            connection.recv(1)
        pid_file.unlink(missing_ok=True)
        os.killpg(0, signal.SIGKILL)  # this process too

    os.closerange(0, 3)  # or the readers of these streams would wait for this process too
    pid_file.symlink_to(str(pid))  # a link, because it is written in one step
    killer = threading.Thread(target=end_with_launcher)
    killer.start()
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % pid)
    _, status = os.waitpid(pid, 0)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    killer.join()


class QuickExit:
    """Ends a process once its threads and its exit handlers are done, without Python's slow freeing of every module."""

    def __init__(self):
        self.status = 1  # what an uncaught exception gives
        atexit.register(self._exit)  # before any library registers, so that it runs last

    def _exit(self):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(self.status)

    def run(self, program, arguments):
        try:
            program(arguments)
            self.status = 0
        except SystemExit as stop:
            if not isinstance(stop.code, str):
                self.status = stop.code or 0
            raise


def main():
    quick_exit = QuickExit()
    import_ahead, run = {"command": (import_command, run_command), "worker": (import_worker, run_worker)}[sys.argv[1]]
    import_ahead()
    assert psutil.Process().num_threads() == 1, "an import started a thread, so it is not safe to fork"
    gc.freeze()  # a collection in a forked process would copy every page

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(sys.argv[2])
    listener.listen()
    print("ready", flush=True)

    connection = accept_launcher(listener)
    quick_exit.run(run, fork_program(connection))


if __name__ == "__main__":
    main()
