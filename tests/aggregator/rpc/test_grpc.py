"""Ways in which gRPC itself has bitten others."""

import asyncio
import subprocess
import sys

import grpc

from ctxcert.rpc import options
from ctxcert.v1.admin_service_pb2 import ListAuditRequest
from ctxcert_agent.runs.supervisor import run_command

PING_MS = 200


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


async def silent_stream(server_options, until):
    """Read a stream that is silent until an event, and return its one message or the error that ended it."""

    async def stay_silent(request, context):
        await until.wait()
        yield b"still here"

    server = grpc.aio.server(options=server_options)
    handlers = {"Wait": grpc.unary_stream_rpc_method_handler(stay_silent)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options.client_options(PING_MS)) as channel:
            return (await channel.unary_stream("/test/Wait")(b"").read()).decode()
    except grpc.aio.AioRpcError as error:
        return error.details().lower().replace("_", " ")
    finally:
        await server.stop(0)


async def test_a_silent_stream_survives_its_own_keepalive():
    """It outlasts two streams in a row that gRPC's default server throws out, which shows that the client does ping."""
    done = asyncio.Event()
    with_our_options = asyncio.create_task(silent_stream(options.server_options(PING_MS), until=done))

    with_the_defaults = [await silent_stream([], until=done) for _ in range(2)]
    done.set()

    assert await with_our_options == "still here"
    assert all("too many pings" in outcome for outcome in with_the_defaults)
