"""The local socket on which the agent serves its node's certificates. It asks for no credentials."""

import contextlib
import os
import socket
import stat
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
import structlog

from ctxcert.answers.servicer import Health, Source, add_certificate_service, set_health
from ctxcert.errors import ConfigError
from ctxcert.system.state import AGENT_SOCKET, LONGEST_SOCKET_PATH

log = structlog.get_logger()

_OPTIONS = [("grpc.max_receive_message_length", 64 * 1024)]  # any local user may call


def usual_path(state_dir: Path) -> Path:
    """The state directory is closed to other users, so systemd's runtime directory is better where there is one."""
    return Path(os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0] or state_dir.absolute()) / AGENT_SOCKET


@contextlib.asynccontextmanager
async def serving(source: Source, path: Path, *, configured: bool) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=256)
    add_certificate_service(server, source, health := Health())
    await set_health(health, serving=True)
    if problem := _problem_with(path):
        if configured:
            raise ConfigError(f"cannot listen on {path}: {problem}; change `socket` in the config")
        log.error("certificates are not served here; set `socket` in the config", path=str(path), problem=problem)
        yield
        return
    server.add_insecure_port(f"unix:{path}")
    path.chmod(0o666)
    await server.start()
    log.info("serving certificates", socket=str(path))
    try:
        yield
    finally:
        await server.stop(grace=0.1)


def _problem_with(path: Path) -> str | None:
    """gRPC says only that binding failed, and would take the path from another agent."""
    if len(os.fsencode(path)) > LONGEST_SOCKET_PATH:
        return "the path is too long for a socket"
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
                if probe.connect_ex(str(path)) == 0:
                    return "another program is listening there"
                path.unlink()
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(str(path))
        path.unlink()
    except OSError as error:
        return error.strerror
    return None
