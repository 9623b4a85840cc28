"""The certificate service, over whatever holds the answers: the aggregator's store or an agent's cache."""

import base64
import functools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ctxcert.answers import choose
from ctxcert.errors import ConfigError
from ctxcert.v1 import certificate_service_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceServicer, add_CertificateServiceServicer_to_server
from ctxcert.v1.envelope_pb2 import SigningKey

SERVICE = pb.DESCRIPTOR.services_by_name["CertificateService"].full_name
Context = grpc.aio.ServicerContext[Any, Any]
Health: TypeAlias = health.aio.HealthServicer
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])
_USUAL_PAGE = 50
_QUESTIONS_KEPT = 10_000
_PAGE_BYTES = 3_000_000  # clients take 4 MiB unless told otherwise


class Source(Protocol):
    async def scope(self, node: str, context: Context) -> str:
        """The node that the caller gets when it names this one. Empty means all. Aborts where it may not ask."""

    async def nodes(self, first: str) -> Sequence[str]:
        """The names from `first` on, in order."""

    async def answers(self, node: str) -> Sequence[Answer]:
        """Never changed in place, so the same object means the same answers."""

    async def keys(self) -> Sequence[SigningKey]: ...

    def updates(self, node: str, cursor: int, context: Context) -> AsyncIterator[pb.Update]: ...


def _refusing(method: Method) -> Method:
    @functools.wraps(method)
    async def call(self: object, request: object, context: Context) -> object:
        try:
            return await method(self, request, context)
        except ConfigError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return cast(Method, call)


class Certificates(CertificateServiceServicer):
    def __init__(self, source: Source) -> None:
        self._source = source
        # By question: the answers that it was chosen from, the choice, and when time alone may change it.
        self._chosen: dict[bytes, tuple[Sequence[Answer], Answer, float]] = {}

    async def _of_one_node(self, query: pb.Query, context: Context) -> Sequence[Answer]:
        query.node = node = await self._source.scope(query.node, context)
        if not node:
            raise ConfigError("name the node")
        return await self._source.answers(node)

    @_refusing
    async def Get(self, request: pb.Query, context: Context) -> Answer:
        known, question = await self._of_one_node(request, context), request.SerializeToString()
        last = self._chosen.get(question)
        if last and last[0] is known and time.time() < last[2]:
            return last[1]
        answer = choose.choose(_as_of_now(known), request)
        if len(self._chosen) >= _QUESTIONS_KEPT:
            self._chosen.clear()
        if answer.sequence:
            self._chosen[question] = known, answer, choose.lapses_at(answer)
        return answer

    @_refusing
    async def Pick(self, request: pb.PickRequest, context: Context) -> pb.PickResponse:
        return choose.rank(_as_of_now(await self._of_one_node(request.query, context)), request)

    @_refusing
    async def List(self, request: pb.ListRequest, context: Context) -> pb.ListResponse:
        choose.wanted_facts(request.query)
        after, only = _read_token(request.page_token), await self._source.scope(request.query.node, context)
        page, size = pb.ListResponse(), 0
        for node in [only] if only else await self._source.nodes(after[0]):
            matching = choose.matching(_as_of_now(await self._source.answers(node)), request.query)
            for each in sorted(matching, key=choose.order):
                if choose.order(each) <= after:
                    continue
                size += each.ByteSize()
                if page.answers and (len(page.answers) >= (request.page_size or _USUAL_PAGE) or size > _PAGE_BYTES):
                    last = json.dumps(choose.order(page.answers[-1]))
                    page.next_page_token = base64.urlsafe_b64encode(last.encode()).decode()
                    return page
                page.answers.append(each)
        return page

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Update]:
        node = await self._source.scope(request.node, context)
        async for update in self._source.updates(node, request.cursor, context):
            now = datetime.now(UTC)
            for each in update.answers:
                each.CopyFrom(choose.as_of(each, now))
            yield update

    async def ListKeys(self, request: pb.ListKeysRequest, context: Context) -> pb.ListKeysResponse:
        return pb.ListKeysResponse(keys=await self._source.keys())


def _as_of_now(known: Sequence[Answer]) -> list[Answer]:
    now = datetime.now(UTC)
    return [choose.as_of(each, now) for each in known]


def _read_token(token: str) -> tuple[str, ...]:
    """It names the last answer and not its position, so that a change between two pages skips nothing."""
    try:
        last = json.loads(base64.urlsafe_b64decode(token)) if token else [""] * 4
    except ValueError:
        last = None
    if not isinstance(last, list) or [type(part) for part in last] != [str] * 4:
        raise ConfigError("page_token must be the next_page_token of the page before")
    return tuple(last)


async def set_health(checks: Health, *, serving: bool) -> None:
    response = health_pb2.HealthCheckResponse
    for service in ("", SERVICE):
        await checks.set(service, response.SERVING if serving else response.NOT_SERVING)


def add_certificate_service(server: grpc.aio.Server, source: Source, checks: Health, *other_services: str) -> None:
    """With the standard health and reflection services."""
    add_CertificateServiceServicer_to_server(Certificates(source), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    listed = [SERVICE, *other_services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)
