"""The yardstick for the aggregator: a bare grpc.aio server, on the same mutual TLS, that sends back what it gets."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import grpc

from ctxcert.system.connections import allow_many_connections
from ctxcert_aggregator.admin.authority import ServerTrust, load_authority, server_credentials

METHOD = "/echo/Echo"


@contextlib.contextmanager
def echo_server(state_dir: Path) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    argv = [sys.executable, "-m", "benchmarks.fleet_echo", state_dir]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield f"127.0.0.1:{int(server.stdout.readline())}", server.pid


async def _serve(state_dir: Path) -> None:
    async def echo(request: bytes, context: object) -> bytes:
        return request

    handlers = grpc.method_handlers_generic_handler("echo", {"Echo": grpc.unary_unary_rpc_method_handler(echo)})
    server = grpc.aio.server(handlers=[handlers])
    authority = load_authority(state_dir)
    trust = ServerTrust(shown=authority, accepted=authority.pem)
    credentials = server_credentials(lambda: trust, "127.0.0.1", timedelta(days=1), mutual=True)
    port = server.add_secure_port("127.0.0.1:0", credentials)
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


if __name__ == "__main__":
    allow_many_connections()
    asyncio.run(_serve(Path(sys.argv[1])))
