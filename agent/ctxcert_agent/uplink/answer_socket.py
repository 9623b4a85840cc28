"""The local socket on which the agent serves its node's certificates. It asks for no credentials."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from ctxcert.answers.servicer import AnswerSource, Health, add_certificate_service, set_health
from ctxcert.errors import ConfigError
from ctxcert.system.state import AGENT_SOCKET, LONGEST_SOCKET_PATH, check_disk
from ctxcert_agent.uplink import socket_limits

log = structlog.get_logger()


def usual_path(state_dir: Path) -> Path:
    """Return the socket's default path. Other users cannot enter the state directory, so systemd's is preferred."""
    runtime_dir, _, _ = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")
    if runtime_dir:
        return Path(runtime_dir) / AGENT_SOCKET
    return state_dir.absolute() / AGENT_SOCKET


@contextlib.asynccontextmanager
async def serving(source: AnswerSource, path: Path, *, configured: bool) -> AsyncIterator[None]:
    """Serve certificates on a socket for the length of the block.

    A path that cannot be used is an error if the operator configured it. Otherwise the agent goes on without a socket.
    """
    server = socket_limits.new_server()
    health = Health()
    add_certificate_service(server, source, health)
    await set_health(health, serving=True)
    if problem := _problem_with(path):
        check_disk(path)
        if configured:
            raise ConfigError(f"cannot listen on {path}: {problem}", "change `socket` in the config")
        log.error("certificates are not served here; set `socket` in the config", path=str(path), problem=problem)
        yield
        return
    private = path.with_name(f".{path.name}")
    server.add_insecure_port(f"unix:{private}")
    private.chmod(0o600)
    await server.start()
    try:
        async with socket_limits.relaying(path, private):
            log.info("serving certificates", socket=str(path))
            yield
    finally:
        await server.stop(grace=0.1)


def _problem_with(path: Path) -> str | None:
    """Return why nothing can listen on a path, or None. A socket that nobody listens on is deleted.

    gRPC would say only that binding failed, and would take the path from another agent.
    """
    if len(os.fsencode(path)) > LONGEST_SOCKET_PATH:
        return "the path is too long for a socket"
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    return "another program is listening there"
            path.unlink()
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(str(path))
        path.unlink()
    except OSError as error:
        return error.strerror
    return None
