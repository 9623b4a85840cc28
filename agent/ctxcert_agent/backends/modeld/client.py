"""Calling modeld. grpcio cannot, because the server picks its codec by content type."""

import asyncio
import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.backends.modeld.calls import SERVICE, Call, TimedMessage, failure_of
from ctxcert_agent.backends.modeld.lease import Address, locate
from ctxcert_agent.failure import Dropped, Failure
from ctxcert_agent.wire.endpoint import Endpoint, unreachable
from ctxcert_agent.wire.loose_json import parse, text_at

ANSWER_LIMIT_S = 15
_CLOSED = "the connection closed in mid-call"


class _JsonCodec(CodecBase):
    __content_subtype__ = "contenoxtransportjson"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return json.dumps(message).encode()

    def decode(self, data: bytes, message_type: Any) -> Any:
        return parse(data)


class _CountingChannel(Channel):
    """A channel that hangs up on an answer past the limit. grpclib itself takes a message of any size."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint.host, endpoint.port, codec=_JsonCodec())
        self.allowance = Allowance()

    def _protocol_factory(self) -> H2Protocol:
        protocol = super()._protocol_factory()
        receive = protocol.data_received

        def count_and_receive(data: bytes) -> None:
            try:
                self.allowance.spend(len(data))
            except Failure:
                self.close()  # the call then ends, and finds its allowance spent
            else:
                receive(data)

        protocol.data_received = count_and_receive  # type: ignore[method-assign]
        return protocol


class ModeldClient:
    """One connection. modeld frees a session's handle when the connection that opened it closes."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._channel: _CountingChannel | None = None
        self._health: Any = None

    @property
    def address(self) -> Address:
        return locate(self._url, datetime.now(UTC))

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
        self._health = None

    async def health(self) -> Any:
        """Return modeld's Health reply, which is asked for once on each connection."""
        if self._health is None:
            health = await self._answer("Health", {}, ANSWER_LIMIT_S)
            instance = text_at(health, "instance_id")
            if instance is None or self.address.instance not in (None, instance):
                raise Failure(pb.ERROR_KIND_UNREACHABLE, f"the modeld at {self._url} is not the lease's holder")
            self._health = health
        return self._health

    async def ask(self, method: str, request: dict[str, Any], limit_s: float = ANSWER_LIMIT_S) -> Any:
        """Call a method that has one reply, and return that reply. Any error raises a `Failure`."""
        await self.health()
        return await self._answer(method, request, limit_s)

    async def call(
        self, method: str, request: dict[str, Any], on_message: Callable[[float, Any], None] | None = None
    ) -> Call:
        """Make a call and return it, with any error that modeld sent. Not reaching modeld raises a `Failure`."""
        if self._channel is None:
            self._channel = _CountingChannel(self.address.endpoint)
        allowance = Allowance()
        self._channel.allowance = allowance
        # modeld refuses a call that is meant for another instance. It looks for the instance in a header, and for some
        # methods in the body as well.
        owner = text_at(self._health, "instance_id")
        fence = {"x-contenox-owner-instance": owner} if owner else {}
        call = Call(method, time.monotonic(), request)
        try:
            async with self._channel.request(
                SERVICE + method, Cardinality.UNARY_STREAM, dict, dict, metadata=fence
            ) as stream:
                await stream.send_message(request | {"owner_instance_id": owner}, end=True)
                async for message in stream:
                    at = time.monotonic()
                    allowance.spend(pieces=1)
                    call.messages.append(TimedMessage(at, message))
                    if on_message:
                        on_message(at, message)
        except GRPCError as error:
            call.error = error.message or error.status.name
        except (StreamTerminatedError, ProtocolError):
            allowance.spend()  # raises if it was we who hung up
            call.error = _CLOSED
        except OSError as error:
            raise unreachable(self._url, error) from None
        call.ended = time.monotonic()
        return call

    async def _answer(self, method: str, request: dict[str, Any], limit_s: float) -> Any:
        try:
            async with asyncio.timeout(limit_s):
                call = await self.call(method, request)
        except TimeoutError:
            raise Failure(pb.ERROR_KIND_TIMEOUT, f"modeld did not answer {method} within {limit_s:.0f} s") from None
        if call.error == _CLOSED and method in ("Health", "ListModels"):  # no model can be the cause of these
            raise Dropped(pb.ERROR_KIND_UNREACHABLE, f"{self._url} does not answer as modeld: {call.error}")
        if call.error and method == "Health":
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{self._url} does not answer as modeld: {call.error}")
        if call.error:
            raise failure_of(call.error)
        return call.response
