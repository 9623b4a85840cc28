"""Server processes on this host: scripted ones under any name, containers, and the ports that lead to them."""

import itertools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.network import free_port

_FORWARDER = [sys.executable, "-S", Path(__file__).with_name("forwarder.py")]
_SCRIPTED = f"""
import json, os, pkgutil, sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
Backend = pkgutil.resolve_name("tests.support." + os.environ["CLASS"])
held = [open(name, "rb") for name in json.loads(os.environ["HOLDS"])]
print(Backend(**json.loads(os.environ["SCRIPT"])).server_port, flush=True)
sys.stdin.read()
"""


class Server(NamedTuple):
    pid: int
    port: int  # in its own network

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def in_container(mounts=None):
    """Return the start of a command that runs in new mount and network namespaces, with folders by mount point."""
    unshare = ["unshare", "--mount", "--net"]
    if (
        sys.platform != "linux"
        or subprocess.run(["sh", "-c", " ".join([*unshare, "ip link"])], capture_output=True).returncode
    ):
        pytest.skip("this user cannot make namespaces, or there is no ip command")
    binds = [shlex.join(["mount", "--bind", str(source), str(point)]) for point, source in (mounts or {}).items()]
    return [*unshare, "sh", "-ec", "; ".join(["ip link set lo up", *binds, 'exec "$@"']), "sh"]


class Host:
    """Starts processes, and ends them at `close`."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = []
        self._numbers = itertools.count()

    def close(self):
        for process in list(self._processes):
            self.stop(process.pid)

    def stop(self, pid):
        [process] = [each for each in self._processes if each.pid == pid]
        self._processes.remove(process)
        process.kill()
        process.communicate()

    def start(self, *command, env=None):
        """Start a program, and return its id and the first line that it prints."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder)} | (env or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._processes.append(subprocess.Popen([*map(str, command)], env=environment, text=True, **pipes))
        return self._processes[-1].pid, self._processes[-1].stdout.readline().strip()

    def scripted(self, command, *, env=None, holds=(), prefix=(), kind="scripted:Scripted", **script):
        """Start a scripted backend whose process has this command line, and has the files in `holds` open."""
        name, *options = shlex.split(command)
        (self.folder / name).write_text(_SCRIPTED)
        settings = {"SCRIPT": json.dumps(script, default=str), "HOLDS": json.dumps(list(map(str, holds)))}
        settings["CLASS"] = kind
        pid, port = self.start(*prefix, sys.executable, self.folder / name, *options, env=settings | (env or {}))
        return Server(pid, int(port))

    def forward(self, *targets):
        """Return a forwarder to these ports."""
        port = free_port()
        return Server(self.start(*_FORWARDER, port, *targets)[0], port)

    def publish(self, server):
        """Return a forwarder into a server's own network. It takes two hops, as rootless containers do."""
        hop = self.folder / f"{next(self._numbers)}.sock"
        self.start("nsenter", f"--net=/proc/{server.pid}/ns/net", *_FORWARDER, hop, server.port)
        return self.forward(hop)
