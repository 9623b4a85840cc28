"""Ways in which gRPC itself has bitten others."""

import asyncio
import subprocess
import sys

import grpc
import pytest

from ctxcert.rpc import network
from ctxcert.v1.admin_service_pb2 import ListAuditRequest
from ctxcert_agent.runs.supervisor import run_command


async def test_children_start_cleanly_beside_a_busy_channel(aggregator, capfd):
    fleet = await aggregator()

    async def call_on():
        while True:
            await fleet.admin.ListAudit(ListAuditRequest(limit=1))

    calls = asyncio.create_task(call_on())
    capfd.readouterr()
    problems = [await run_command(["true"], 30) for _ in range(200)]

    assert calls.cancel()
    assert (problems, capfd.readouterr().err) == ([None] * 200, "")


def test_the_command_turns_grpcs_fork_handlers_off_before_it_loads_grpc():
    code = (
        "import atexit, os, sys; os.environ.pop('GRPC_ENABLE_FORK_SUPPORT', 0); from ctxcert_cli.main import main;"
        "atexit.register(lambda: print('grpc' in sys.modules, os.environ['GRPC_ENABLE_FORK_SUPPORT'])); main()"
    )

    assert subprocess.check_output([sys.executable, "-c", code, "--help"], text=True).endswith("False 0\n")


@pytest.mark.parametrize("shipped", [True, False])
async def test_a_silent_stream_survives_its_own_keepalive(shipped):
    """With gRPC's default server options the same client is thrown out, which shows that it does ping."""
    interval_ms = 1000

    async def stay_silent(request, context):
        await asyncio.sleep((10 if shipped else 60) * interval_ms / 1000)
        yield b"still here"

    server = grpc.aio.server(options=network.server_options(interval_ms) if shipped else [])
    handlers = {"Wait": grpc.unary_stream_rpc_method_handler(stay_silent)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", network.client_options(interval_ms)) as channel:
        try:
            outcome = (await channel.unary_stream("/test/Wait")(b"").read()).decode()
        except grpc.aio.AioRpcError as error:
            outcome = error.details().lower().replace("_", " ")
    await server.stop(0)

    assert ("still here" if shipped else "too many pings") in outcome
