"""What the tap adds to first output: the same requests with and without it, interleaved in one run.

Server, tap and client are three processes, as a backend, the worker and contenox are.
"""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import time

from ctxcert_agent.backends.openai import CompletionStream
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.http_stream import HttpDecoder
from ctxcert_agent.wire.tap import Tap

PREFILL_S = 0.02
FIRST_OUTPUT = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
PROMPT_BYTES = {"4k tokens": 14_000, "128k tokens": 450_000}


def serve(listener: socket.socket) -> None:
    """Answer each request, which is a length and that many bytes, with one piece of output after a fixed time."""
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as requests:
            while size := requests.read(4):
                requests.read(int.from_bytes(size))
                time.sleep(PREFILL_S)
                connection.sendall(FIRST_OUTPUT)


def relay(port: int, addresses: "multiprocessing.Queue[str]") -> None:
    """Run a tap in front of the port, and put its address on the queue."""

    async def run() -> None:
        async with Tap(Endpoint("127.0.0.1", port), lambda: HttpDecoder(CompletionStream)) as tap:
            addresses.put(tap.address)
            await asyncio.Event().wait()

    asyncio.run(run())


def first_output_ms(port: int, size: int) -> float:
    """Return the time to first output for a prompt of this many bytes.

    The connection is already open, as contenox's is after it has listed the models.
    """
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        exchange_ms(connection, b"")
        return exchange_ms(connection, bytes(size))


def exchange_ms(connection: socket.socket, body: bytes) -> float:
    """Send one request, and return how long its answer took."""
    request = len(body).to_bytes(4) + body
    started = time.perf_counter()
    connection.sendall(request)
    connection.recv(len(FIRST_OUTPUT))
    return (time.perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100)
    requests = parser.parse_args().requests
    listener = socket.create_server(("127.0.0.1", 0))
    _, direct_port = listener.getsockname()
    addresses: multiprocessing.Queue[str] = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
    multiprocessing.Process(target=relay, args=(direct_port, addresses), daemon=True).start()
    _, tap_port = addresses.get().split(":")
    for name, size in PROMPT_BYTES.items():
        direct_ms = []
        tapped_ms = []
        for _ in range(requests):
            direct_ms.append(first_output_ms(direct_port, size))
            tapped_ms.append(first_output_ms(int(tap_port), size))
        direct = statistics.median(direct_ms)
        tapped = statistics.median(tapped_ms)
        print(
            f"{name}: median {direct:.2f} ms direct, {tapped:.2f} ms tapped; "
            f"ratio {tapped / direct:.3f}, added {tapped - direct:.2f} ms"
        )


if __name__ == "__main__":
    main()
