"""Facts from a backend's local process and files."""

import hashlib
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ctxcert.facts import known, text_of, value_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DRIVER
from ctxcert.v1.hardware_pb2 import Device
from ctxcert_agent.backends import llama_server, ollama, vllm
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.settings import settings_of
from ctxcert_agent.cache import weights_digest
from ctxcert_agent.cells import devices
from ctxcert_agent.hardware.inventory import HostReport
from ctxcert_agent.processes.local import LocalProcess, _only_server_of, _socket_owners, find_listener
from ctxcert_agent.target import Target


def process(command, environment=None):
    return LocalProcess([1], "1@0", command.split(), environment, Path("/"))


def values(facts):
    return {name: value_of(fact) for name, fact in facts.items() if name != "backend_settings"}


@pytest.mark.parametrize(
    ("reader", "command", "environment", "expected"),
    [
        (llama_server, "llama-server -m m.gguf", {}, {"kv_precision": "f16"}),
        (llama_server, "llama-server -m m.gguf", None, {}),
        (llama_server, "llama-server -ctk q8_0 --cache-type-v=q4_0", None, {"kv_precision": "q8_0/q4_0"}),
        (llama_server, "llama-server", {"LLAMA_ARG_CACHE_TYPE_K": "q8_0"}, {"kv_precision": "q8_0/f16"}),
        (ollama, "ollama serve", {"OLLAMA_NUM_PARALLEL": "4"}, {"kv_precision": "f16", "slots": 4}),
        (ollama, "ollama serve", {"OLLAMA_KV_CACHE_TYPE": "q8_0"}, {}),
        (
            ollama,
            "ollama serve",
            {"OLLAMA_KV_CACHE_TYPE": "q8_0", "OLLAMA_FLASH_ATTENTION": "1"},
            {"kv_precision": "q8_0"},
        ),
        (
            vllm,
            "python vllm serve m --kv_cache_dtype fp8 --speculative-config {}",
            {},
            {"kv_precision": "fp8", "speculative": "on"},
        ),
        (vllm, "python vllm serve --config c.yaml", {}, {}),
    ],
)
def test_a_default_is_a_fact_only_where_nothing_unseen_could_override_it(reader, command, environment, expected):
    assert values(reader._process_facts(process(command, environment))) == expected


def test_settings_hold_what_matters_and_no_secret_or_path():
    command = "llama-server -m /home/me/m.gguf --port 8080 --api-key hunter2 -t 8 --new-option --lora /home/me/a.gguf"

    settings = settings_of(
        process(command, {"LLAMA_ARG_BATCH": "64", "LLAMA_ARG_API_KEY": "hunter2", "HOME": "/"}), "LLAMA_ARG_"
    )

    assert settings.startswith("--lora sha256:")
    assert settings.endswith("; --new-option; -t 8; LLAMA_ARG_BATCH 64")


def test_a_hugging_face_name_leads_to_the_servers_own_cache(tmp_path):
    repository = tmp_path / "hub" / "models--org--m"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")

    assert (
        vllm._weights(process("vllm serve org/m", {"HF_HOME": str(tmp_path)}), "org/m") == repository / "snapshots/abc"
    )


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


def test_weights_are_hashed_once_and_again_when_they_change(tmp_path, monkeypatch):
    weights, reads, hash_file = tmp_path / "m.gguf", [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or hash_file(*arguments))
    weights.write_bytes(b"one")
    before = weights.stat()

    digests = [weights_digest([weights], tmp_path) for _ in range(2)]
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"two")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would

    assert (digests, len(reads)) == ([f"sha256:{hashlib.sha256(b'one').hexdigest()}"] * 2, 1)
    assert weights_digest([weights], tmp_path) == f"sha256:{hashlib.sha256(b'two').hexdigest()}"


def test_a_file_that_is_newer_than_its_server_is_not_what_it_serves(tmp_path):
    (tmp_path / "old.gguf").touch()
    (tmp_path / "link.gguf").symlink_to(sys.executable)
    changed = (tmp_path / "old.gguf").stat().st_ctime

    earlier, later = (replace(process("llama-server"), started_at=changed + offset) for offset in (-60, 60))

    assert [earlier.predates(tmp_path / name) for name in ("old.gguf", "link.gguf")] == [True, True]
    assert not later.predates(tmp_path / "old.gguf")


def test_an_idle_backend_on_a_gpu_host_keeps_the_devices_that_it_was_seen_on(tmp_path, monkeypatch):
    cpu = known(FACT_SOURCE_DRIVER, device_kind="cpu")
    now = {}

    def kind(loaded, driver="1"):
        gpu = known(FACT_SOURCE_DRIVER, device_kind="gpu", driver_version=driver)
        now["used"] = gpu if loaded else cpu
        monkeypatch.setattr(
            devices, "describe_host", lambda **_: HostReport({}, [Device(facts=gpu), Device(facts=cpu)], [])
        )
        description = Description({}, process=process("ollama serve"), loaded=loaded)
        return text_of(devices.host_report(description, Target("http://127.0.0.1:1"), tmp_path).facts, "device_kind")

    monkeypatch.setattr(devices, "describe_for", lambda *_, **__: HostReport(now["used"], [], []))

    assert [kind(False), kind(True), kind(False), kind(False, driver="2")] == [None, "gpu", "gpu", None]
