"""The certificate service, over whatever holds the answers: the aggregator's store or an agent's cache."""

import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ctxcert.answers import aged_watch, changes, paging, states
from ctxcert.answers.choose import choose, rank
from ctxcert.answers.purpose import with_enough_users
from ctxcert.answers.query import matching, wanted_facts
from ctxcert.errors import ConfigError
from ctxcert.v1 import certificate_service_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceServicer, add_CertificateServiceServicer_to_server
from ctxcert.v1.envelope_pb2 import SigningKey

SERVICE = pb.DESCRIPTOR.services_by_name["CertificateService"].full_name
Context = grpc.aio.ServicerContext[Any, Any]
Health: TypeAlias = health.aio.HealthServicer
Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])
_DEFAULT_PAGE_SIZE = 50
_PAGE_BYTES = 3_000_000  # clients take 4 MiB unless told otherwise
_CHOICES_KEPT = 10_000
_LARGEST_KEPT_QUERY_BYTES = 4096  # so that large queries cannot fill the memory


class AnswerSource(Protocol):
    """Whatever holds the answers."""

    async def scope(self, node: str, context: Context) -> str:
        """Return the node that the caller gets when it names this one, or abort the call. Empty means all."""

    async def nodes(self, first: str) -> Sequence[str]:
        """Return the nodes' names from `first` on, in order."""

    async def answers(self, node: str) -> Sequence[Answer]:
        """Return a node's answers. They are never changed in place, so the same object means the same answers."""

    async def keys(self) -> Sequence[SigningKey]:
        """Return the public keys that records are signed with."""

    def updates(self, node: str, cursor: int, context: Context, *, statements: bool) -> AsyncIterator[pb.Update]:
        """Yield the answers now and after each change, with the records that have ended since `cursor`.

        With `statements`, also yield each new statement.
        """


class _CachedChoice(NamedTuple):
    chosen_from: Sequence[Answer]
    answer: Answer
    lapses_at: float  # in seconds since the epoch


def _refusing_bad_requests(method: Method) -> Method:
    """Make a method answer a ConfigError with INVALID_ARGUMENT."""

    @functools.wraps(method)
    async def call(self: object, request: object, context: Context) -> object:
        try:
            return await method(self, request, context)
        except ConfigError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return cast(Method, call)


class CertificateService(CertificateServiceServicer):
    def __init__(self, source: AnswerSource) -> None:
        self._source = source
        self._choices: dict[bytes, _CachedChoice] = {}  # by the serialised query

    async def _answers_of_one_node(self, query: pb.Query, context: Context) -> Sequence[Answer]:
        """Return the answers of the node that the caller means, and write that node's name into the query."""
        node = await self._source.scope(query.node, context)
        if not node:
            raise ConfigError("name the node")
        query.node = node
        return await self._source.answers(node)

    @_refusing_bad_requests
    async def Get(self, request: pb.Query, context: Context) -> Answer:
        """Return the answer to a query. Readers repeat theirs, so a choice is kept until it could change."""
        answers = await self._answers_of_one_node(request, context)
        key = request.SerializeToString()
        cached = self._choices.get(key)
        if cached and cached.chosen_from is answers and time.time() < cached.lapses_at:
            return cached.answer
        # Expiry does not affect which answer is chosen, so only that one is checked for it.
        answer = states.as_of(choose(answers, request), datetime.now(UTC))
        if len(self._choices) >= _CHOICES_KEPT:
            self._choices.clear()
        if answer.sequence and len(key) <= _LARGEST_KEPT_QUERY_BYTES:
            self._choices[key] = _CachedChoice(answers, answer, states.lapses_at(answer))
        return answer

    @_refusing_bad_requests
    async def Pick(self, request: pb.PickRequest, context: Context) -> pb.PickResponse:
        answers = await self._answers_of_one_node(request.query, context)
        return rank(_as_of_now(answers), request)

    @_refusing_bad_requests
    async def List(self, request: pb.ListRequest, context: Context) -> pb.ListResponse:
        wanted = wanted_facts(request.query)
        start = paging.read_token(request.page_token)
        only_node = await self._source.scope(request.query.node, context)
        nodes = [only_node] if only_node else await self._source.nodes(start.node)
        page_size = request.page_size or _DEFAULT_PAGE_SIZE
        page = pb.ListResponse()
        page_bytes = 0
        for node in nodes:
            answers = _as_of_now(with_enough_users(await self._source.answers(node), request.query))
            for answer in sorted(matching(answers, request.query, wanted), key=paging.position_of):
                if paging.position_of(answer) <= start:
                    continue
                page_bytes += answer.ByteSize()
                is_full = len(page.answers) >= page_size or page_bytes > _PAGE_BYTES
                if page.answers and is_full:
                    page.next_page_token = paging.token_after(page.answers[-1])
                    return page
                page.answers.append(answer)
        return page

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Update]:
        node = await self._source.scope(request.node, context)
        statements = request.statements or request.max_age_s > 0
        if statements and not node:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "name the node; a statement is about one node")
        updates = self._source.updates(node, request.cursor, context, statements=statements)
        if request.max_age_s:
            updates = aged_watch.held_to_age(updates, node, await self._source.answers(node), request.max_age_s)
        sender = changes.Sender()
        async for update in updates:
            now = datetime.now(UTC)
            for answer in update.answers:
                answer.CopyFrom(states.as_of(answer, now))
            if request.only_changes:
                sender.shorten(update)
            yield update

    async def ListKeys(self, request: pb.ListKeysRequest, context: Context) -> pb.ListKeysResponse:
        return pb.ListKeysResponse(keys=await self._source.keys())


def _as_of_now(answers: Sequence[Answer]) -> list[Answer]:
    now = datetime.now(UTC)
    return [states.as_of(answer, now) for answer in answers]


async def set_health(checks: Health, *, serving: bool) -> None:
    """Set what the health service says of the whole server and of the certificate service."""
    response = health_pb2.HealthCheckResponse
    status = response.SERVING if serving else response.NOT_SERVING
    for service in ("", SERVICE):
        await checks.set(service, status)


def add_certificate_service(
    server: grpc.aio.Server, source: AnswerSource, checks: Health, *other_services: str
) -> None:
    """Add the certificate service to a server, with the standard health and reflection services."""
    add_CertificateServiceServicer_to_server(CertificateService(source), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    listed = [SERVICE, *other_services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)
