"""Our HTTP client, against servers that answer with exact bytes."""

import asyncio
import contextlib
import datetime
import json
import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target
from ctxcert_agent.wire import endpoint

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
WORD = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
HELLO = [{"role": "user", "content": "héllo"}]


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextlib.asynccontextmanager
async def answering(answer, *, stays=False, tls=None):
    """Gives its port, and a queue that gets each request once the connection is over."""
    requests = asyncio.Queue()

    async def serve(reader, writer):
        request = await reader.read(1 << 16)
        writer.write(answer)
        with contextlib.suppress(ConnectionError):
            await (reader.read() if stays else writer.drain())
        writer.close()
        requests.put_nowait(request)

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1], requests


def backend(port, origin="http://127.0.0.1", **target):
    return OpenAI(Target(f"{origin}:{port}/behind%20proxy", model="m", **target))


@pytest.mark.parametrize(
    "answer",
    [
        OK,
        b"HTTP/1.0 200 OK\r\n\r\n{}",
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        STREAM + chunk(b"{") + chunk(b"}") + chunk(b""),
    ],
)
async def test_every_framing_of_a_body_is_read(answer):
    async with answering(answer) as (port, _):
        assert await backend(port).fetch("/x") == (200, "{}")


async def test_a_request_carries_its_path_host_key_and_body(monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    async with answering(OK) as (port, requests):
        await backend(port, api_key_env="KEY").ask("/x", HELLO)
        head, _, body = (await requests.get()).partition(b"\r\n\r\n")

    wanted = ["POST /behind%20proxy/x HTTP/1.1", f"Host: 127.0.0.1:{port}", "Authorization: Bearer secret"]
    assert {*wanted, f"Content-Length: {len(body)}"} <= set(head.decode().split("\r\n"))
    assert json.loads(body) == HELLO


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (b"", pb.ERROR_KIND_UNREACHABLE, "closed the connection without an answer"),
        (OK[:-1], pb.ERROR_KIND_UNREACHABLE, "closed the connection"),
        (b"\0\0\0\4\0\0\0\0\0", pb.ERROR_KIND_PROTOCOL, "does not speak HTTP/1.1"),
        (b"SSH-2.0-x\r\n\r\n", pb.ERROR_KIND_PROTOCOL, "does not speak HTTP/1.1"),
        (b"HTTP/1.1 302 Found\r\nLocation: /y\r\nContent-Length: 0\r\n\r\n", pb.ERROR_KIND_UNSUPPORTED, "HTTP 302"),
    ],
)
async def test_what_is_no_answer_is_named(answer, kind, words):
    async with answering(answer) as (port, _):
        with pytest.raises(Failure, match=words) as caught:
            await backend(port).ask("/x")

    assert caught.value.kind == kind


async def test_a_silent_server_is_a_timeout():
    async with answering(b"", stays=True) as (port, _):
        with pytest.raises(Failure, match="did not answer") as caught:
            await backend(port).ask("/x", limit_s=0.1)

    assert caught.value.kind == pb.ERROR_KIND_TIMEOUT


async def test_a_name_whose_addresses_all_refuse_says_so(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        twice = socket.getaddrinfo(*unused.getsockname(), type=socket.SOCK_STREAM) * 2
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: twice)

        with pytest.raises(Failure, match="connection refused"):
            await backend(unused.getsockname()[1], "http://localhost").ask("/x")


@pytest.mark.parametrize(
    ("answer", "kind", "outputs"),
    [
        (STREAM + chunk(WORD), pb.ERROR_KIND_BACKEND, 1),
        (b"", pb.ERROR_KIND_BACKEND, 0),
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n", pb.ERROR_KIND_BUSY, 0),
    ],
)
async def test_a_turn_that_is_not_finished_is_a_failure(answer, kind, outputs):
    async with answering(answer) as (port, _):
        reply = await backend(port).raw_turn(HELLO, 16, lambda _: None)

    assert (reply.failure.kind, len(reply.outputs)) == (kind, outputs)


async def test_cancelling_a_turn_hangs_up_so_that_the_backend_stops():
    async with answering(STREAM + chunk(WORD), stays=True) as (port, requests):
        turn = asyncio.create_task(backend(port).raw_turn(HELLO, 16, lambda _: turn.cancel()))

        assert b"max_tokens" in await asyncio.wait_for(requests.get(), 30)


@pytest.mark.parametrize(
    ("trusted", "host", "is_accepted"),
    [(True, "localhost", True), (False, "localhost", False), (True, "127.0.0.1", False)],
)
async def test_https_checks_the_issuer_and_the_name(tmp_path, monkeypatch, request, trusted, host, is_accepted):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    pem, file = serialization.Encoding.PEM, tmp_path / "server.pem"
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
    file.write_bytes(
        certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(file)
    monkeypatch.setenv("SSL_CERT_FILE", str(file if trusted else tmp_path / "none"))
    endpoint._trusted_roots.cache_clear()
    request.addfinalizer(endpoint._trusted_roots.cache_clear)

    async with answering(OK, tls=tls) as (port, _):
        with contextlib.nullcontext() if is_accepted else pytest.raises(Failure, match=r"not trusted.*SSL_CERT_FILE"):
            assert await backend(port, f"https://{host}").ask("/x") == {}


async def test_a_name_is_looked_up_once_and_not_in_every_turn(monkeypatch):
    asked, look_up = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *rest: asked.append(name) or look_up("127.0.0.1", *rest))
    async with answering(OK) as (port, _):
        named = backend(port, "http://backend.invalid")

        assert [await named.ask("/") for _ in range(3)] == [{}] * 3
    assert asked == ["backend.invalid"]


@pytest.mark.parametrize(("encoding", "problem"), [(b"br", "answered in br"), (b"gzip", "gzip is broken")])
async def test_an_answer_that_cannot_be_decompressed_is_named(encoding, problem):
    async with answering(OK.replace(b"OK\r\n", b"OK\r\nContent-Encoding: %s\r\n" % encoding)) as (port, _):
        with pytest.raises(Failure, match=problem):
            await backend(port).ask("/")
