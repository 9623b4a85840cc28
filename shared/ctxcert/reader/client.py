"""The reader's client: what context may be advertised for a model, and which models serve a context."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc

from ctxcert.answers.query import wanted_facts
from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert.reader.advice import Advice, advise
from ctxcert.reader.replay import FloorMemory, Floors, cell_floors
from ctxcert.rpc import dialling
from ctxcert.rpc.addresses import normal_address
from ctxcert.system import state
from ctxcert.trust import signing
from ctxcert.trust.identity import load_identity
from ctxcert.trust.renewal import Renewer
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub

PathLike = str | os.PathLike[str]
# What keeps a client from getting an answer. It is reported in the result, and not raised.
_READ_ERRORS = (dialling.CallFailed, ConfigError, OSError)


@dataclass(frozen=True)
class Choice:
    """The models of one node. When nobody answered, the lists are empty and `problem` says why."""

    serving: Sequence[Advice] = ()  # certified for the context, best first
    fitting: Sequence[Advice] = ()  # it fits in memory, and is not certified
    others: Sequence[Advice] = ()
    problem: str = ""


class Client:
    """Asks the agent on this host, or with `identity` the aggregator. Threads may share one.

    socket: the agent's; by default /run/ctxcert/agent.sock.
    identity: a folder that `ctxcert login` filled. `addresses` then replaces those kept in it.
    node: the host that answers must be about. The aggregator needs it.
    keys: a file from `ctxcert certs keys`. The aggregator needs it; for an agent, the default is beside its socket.
    memory: a file for the sequence numbers seen. Without one, they are forgotten with this object.
    max_age_s: give no tokens unless the aggregator has stated this recently that the record is current.
    """

    def __init__(
        self,
        *,
        socket: PathLike | None = None,
        identity: PathLike | None = None,
        addresses: Sequence[str] = (),
        node: str = "",
        keys: PathLike | None = None,
        memory: PathLike | None = None,
        timeout_s: float = 2,
        max_age_s: float | None = None,
    ) -> None:
        if max_age_s is not None and not max_age_s > 0:
            raise ValueError(f"max_age_s must be above 0, or None for no limit, not {max_age_s}")
        if identity and (socket or not (node and keys)):
            raise ValueError("with an identity, give node and keys, and no socket")
        if isinstance(addresses, str) or (addresses and not identity):
            raise ValueError("addresses must be a list, and needs an identity")
        self._socket = Path(socket or state.RUN_DIR / state.AGENT_SOCKET).absolute()
        self._identity = Path(identity) if identity else None
        self._addresses = [normal_address(address) for address in addresses]
        self._renewer = Renewer()
        self._node = node
        self._timeout_s = timeout_s
        self._max_age_s = max_age_s
        self._keys = Path(keys) if keys else self._socket.with_name(state.KEYS_FILE)
        self._memory = FloorMemory(Path(memory) if memory else None)

    def context(
        self,
        model_digest: str,
        *,
        backend: str,
        latency_tier: str = "",
        model: str = "",
        facts: Mapping[str, str] | None = None,
        users: int = 1,
    ) -> Advice:
        """Return what `backend` may advertise for these weights, to each of `users` people at once.

        Only a malformed question raises, with ValueError.
        """
        if not model_digest or not backend:
            raise ValueError("model_digest and backend are both needed, since a claim holds for one backend only")
        query = self._query(latency_tier, facts, users, model_digest=model_digest, backend=backend, model=model)
        deadline = time.monotonic() + self._timeout_s
        try:
            answer = self._call("Get", query)
            keys = signing.load_keys(self._keys)
            with self._memory.editing(deadline) as floors:
                return advise(answer, query, keys, floors, datetime.now(UTC), self._max_age_s)
        except _READ_ERRORS as error:
            return Advice(tokens=0, state="unavailable", reason=f"No certificate could be read: {error}")

    def pick(
        self,
        min_context: int,
        *,
        latency_tier: str = "",
        backend: str = "",
        facts: Mapping[str, str] | None = None,
        users: int = 1,
    ) -> Choice:
        """Return the models that are certified for at least `min_context` tokens for each of `users` at once."""
        query = self._query(latency_tier, facts, users, backend=backend)
        request = PickRequest(query=query, min_context=min_context)
        deadline = time.monotonic() + self._timeout_s
        try:
            picked = self._call("Pick", request)
            keys = signing.load_keys(self._keys)
            with self._memory.editing(deadline) as floors:
                return choice_of(picked, request, keys, floors, self._max_age_s)
        except _READ_ERRORS as error:
            return Choice(problem=f"No certificates could be read: {error}")

    def _query(self, latency_tier: str, facts: Mapping[str, str] | None, users: int, **named: Any) -> Query:
        """Build a query, and raise ValueError if it is malformed."""
        if not 0 <= users < 2**32:
            raise ValueError(f"users must be a number of people, not {users}")
        query = Query(node=self._node, latency_tier=latency_tier, facts=facts, users=users, **named)
        try:
            wanted_facts(query)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return query

    def _call(self, method: str, request: Query | PickRequest) -> Any:
        """Call a method of the certificate service, on the agent or on the aggregator."""

        def rpc(channel: grpc.Channel, limit_s: float) -> Any:
            return getattr(CertificateServiceStub(channel), method)(request, timeout=limit_s)

        if not self._identity:
            return dialling.call([f"unix:{self._socket}"], None, rpc, self._timeout_s)
        identity = load_identity(self._identity, "run `ctxcert login`")  # each time, since it is renewed in place
        addresses = self._addresses or identity.addresses
        deadline = time.monotonic() + self._timeout_s
        reply = dialling.call(addresses, identity.credentials, rpc, self._timeout_s)
        self._renewer.look_if_due(identity.at(addresses), self._identity, deadline)
        return reply


def choice_of(
    picked: PickResponse, request: PickRequest, keys: signing.Keys, floors: Floors, max_age_s: float | None = None
) -> Choice:
    """Verify a server's ranking. A model stays among those that serve only if its signed record says so."""
    needed = max(1, request.min_context)
    serving = []
    others = []
    for answer in picked.serving:
        advice = _advise_on_picked(answer, request, keys, floors, max_age_s)
        if advice.tokens >= needed:
            serving.append(advice)
        else:
            others.append(advice)
    others += [_advise_on_picked(answer, request, keys, floors, max_age_s) for answer in picked.others]
    fitting = [_advise_on_picked(answer, request, keys, floors, max_age_s) for answer in picked.fitting]
    return Choice(serving=serving, fitting=fitting, others=others)


def _advise_on_picked(
    answer: Answer, request: PickRequest, keys: signing.Keys, floors: Floors, max_age_s: float | None
) -> Advice:
    """Verify one answer of a ranking, as if the reader had asked for its model and node by name."""
    query = Query()
    query.CopyFrom(request.query)
    query.facts["model_name"] = text_of(answer.facts, "model_name") or ""
    query.ClearField("model")
    query.node = query.node or answer.node
    # The floors of questions are left out: two cells of one model may both serve, and neither is a replay of the other.
    raised = cell_floors(floors)
    advice = advise(answer, query, keys, raised, datetime.now(UTC), max_age_s)
    floors.update(cell_floors(raised))
    return advice
