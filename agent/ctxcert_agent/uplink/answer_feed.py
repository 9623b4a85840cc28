"""Keeping the answer cache up to date from the aggregator, and voiding it when the aggregator refuses this node."""

import asyncio

import grpc

from ctxcert.answers import changes
from ctxcert.errors import CannotMeasure
from ctxcert.rpc.refusals import Metadata, means_removed
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert_agent.uplink.answer_cache import AnswerCache

_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.ALREADY_EXISTS)


class HungUp(CannotMeasure):
    """The link to the aggregator ended, or could not be made."""


async def follow_answers(channel: grpc.aio.Channel, cache: AnswerCache) -> None:
    """Pass the aggregator's updates to the cache until their stream ends. Raise HungUp if it ends in an error."""
    request = WatchRequest(cursor=cache.cursor, statements=True, only_changes=True)
    receiver = changes.Receiver()
    try:
        async for update in CertificateServiceStub(channel).Watch(request):
            receiver.complete(update)
            cache.receive(update)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:
            details = error.details() or ""
            void_if_refused(cache, error.code(), details, error.trailing_metadata())
            raise HungUp(f"the aggregator hung up: {details}") from None
        cache.void_all("it serves no certificates; upgrade it", removed=False)
        await asyncio.Future()  # never returns, so that the link stays up and measuring goes on


def void_if_refused(
    cache: AnswerCache, code: grpc.StatusCode, details: str, trailing_metadata: Metadata | None
) -> None:
    """Void the cache if a call failed because the aggregator refuses this node. An outage leaves it as it is."""
    removed = means_removed(trailing_metadata, details)
    if removed or code in _REFUSALS:
        cache.void_all(details, removed=removed)
