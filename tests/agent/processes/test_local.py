"""Finding the process behind a local address."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from ctxcert_agent.processes.local import LocalProcess, _only_server_of, _socket_owners, find_listener


def process(command, environment=None):
    return LocalProcess([1], "1@0", command.split(), environment, Path("/"))


def test_the_listener_of_a_local_port_is_found():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        assert find_listener("127.0.0.1", port, "x").pids[0] == os.getpid()
        assert find_listener("127.0.0.2", port, "x") is None
        assert sys.platform != "linux" or _socket_owners(port) == {os.geteuid()}


def test_another_users_server_is_named_only_when_it_is_their_only_one():
    name = f"server-{os.getpid()}"
    servers = []
    try:
        for expected in (True, False):
            servers.append(subprocess.Popen([name], executable="cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            servers[-1].stdin.write(b"up\n")
            servers[-1].stdin.flush()
            servers[-1].stdout.readline()
            assert bool(_only_server_of({os.geteuid()}, name)) == expected
    finally:
        for server in servers:
            server.communicate()


def test_a_file_that_is_newer_than_its_server_is_not_what_it_serves(tmp_path):
    (tmp_path / "old.gguf").touch()
    (tmp_path / "link.gguf").symlink_to(sys.executable)
    changed = (tmp_path / "old.gguf").stat().st_ctime

    earlier, later = (replace(process("llama-server"), started_at=changed + offset) for offset in (-60, 60))

    assert [earlier.predates(tmp_path / name) for name in ("old.gguf", "link.gguf")] == [True, True]
    assert not later.predates(tmp_path / "old.gguf")
