"""The hosts and the model server on which the guides are followed."""

import os
import shutil
import signal

import pytest

from tests.guides.computer import Computer
from tests.support.models import metadata, write_gguf
from tests.support.network import free_port


@pytest.fixture
def contenox(stand_in):
    return os.environ.get("CONTENOX_BIN") or stand_in


@pytest.fixture
def computer(folder, installed, contenox):
    """Return a function that gives another host. Its service is stopped after the test."""
    computers = []
    addresses = {name: f"127.0.0.1:{free_port()}" for name in ("certs.example.net", "certs-b.example.net")}

    def add(kind=None):
        if kind and (os.geteuid() != 0 or not shutil.which("systemd-sysusers")):
            pytest.skip("installing a service needs root, and systemd's programs")
        computers.append(Computer(folder / str(len(computers)), installed, contenox, kind))
        computers[-1].replacements |= addresses
        return computers[-1]

    yield add
    for each in reversed(computers):
        each.service.stop(signal.SIGKILL)
    logs = "".join(each.service.log.read_text() for each in computers if each.service.log.exists())
    print(logs[-10_000:])
    assert "Traceback" not in logs


@pytest.fixture
def serve(host):
    """Return a function that starts a scripted llama-server for a host, with model.gguf in its home."""

    def start(computer, **script):
        model = computer.path("model.gguf")
        write_gguf(model, metadata("llama", 2, 4, 2, 256) | {"general.file_type": 7})
        server = host.scripted(f"llama-server -m {model}", model_path=model, **{"decode_ms": 0} | script)
        computer.replacements["http://127.0.0.1:8080"] = server.url
        computer.env["CTXCERT_SEARCH"] = server.url
        return server

    return start
