"""The reader's client: what context may be advertised for a model, and which models serve a context."""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc

from ctxcert.answers import choose
from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert.reader.advice import Advice, Floors, advise
from ctxcert.rpc import dialling
from ctxcert.rpc.network import normal_address
from ctxcert.system import state
from ctxcert.trust import signing
from ctxcert.trust.identity import load_identity
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub

PathLike = str | os.PathLike[str]
_TROUBLE = (dialling.CallFailed, ConfigError, OSError)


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
    ) -> None:
        if identity and (socket or not (node and keys)):
            raise ValueError("with an identity, give node and keys, and no socket")
        if isinstance(addresses, str) or (addresses and not identity):
            raise ValueError("addresses must be a list, and needs an identity")
        self._socket = Path(socket or state.RUN_DIR / state.AGENT_SOCKET).absolute()
        self._identity = Path(identity) if identity else None
        self._addresses = [normal_address(address) for address in addresses]
        self._node, self._timeout_s = node, timeout_s
        self._keys = Path(keys) if keys else self._socket.with_name(state.KEYS_FILE)
        self._memory = Path(memory) if memory else None
        self._floors: Floors = {}
        self._lock = threading.Lock()

    def context(
        self,
        model_digest: str,
        *,
        backend: str,
        latency_tier: str = "",
        model: str = "",
        facts: Mapping[str, str] | None = None,
    ) -> Advice:
        """What `backend` may advertise for these weights. Only a malformed question raises, with ValueError."""
        if not model_digest or not backend:
            raise ValueError("model_digest and backend are both needed, since a claim holds for one backend only")
        query = self._query(latency_tier, facts, model_digest=model_digest, backend=backend, model=model)
        deadline = time.monotonic() + self._timeout_s
        try:
            answer = self._call("Get", query)
            keys = signing.load_keys(self._keys)
            with self._remembering(deadline) as floors:
                return advise(answer, query, keys, floors, datetime.now(UTC))
        except _TROUBLE as error:
            return Advice(0, "unavailable", f"No certificate could be read: {error}")

    def pick(
        self, min_context: int, *, latency_tier: str = "", backend: str = "", facts: Mapping[str, str] | None = None
    ) -> Choice:
        """The models that are certified for at least `min_context` tokens."""
        request = PickRequest(query=self._query(latency_tier, facts, backend=backend), min_context=min_context)
        deadline = time.monotonic() + self._timeout_s
        try:
            picked = self._call("Pick", request)
            keys = signing.load_keys(self._keys)
            with self._remembering(deadline) as floors:
                return choice_of(picked, request, keys, floors)
        except _TROUBLE as error:
            return Choice(problem=f"No certificates could be read: {error}")

    def _query(self, latency_tier: str, facts: Mapping[str, str] | None, **named: Any) -> Query:
        query = Query(node=self._node, latency_tier=latency_tier, facts=facts, **named)
        try:
            choose.wanted_facts(query)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return query

    def _call(self, method: str, request: Query | PickRequest) -> Any:
        def rpc(channel: grpc.Channel, limit_s: float) -> Any:
            return getattr(CertificateServiceStub(channel), method)(request, timeout=limit_s)

        if not self._identity:
            return dialling.call([f"unix:{self._socket}"], None, rpc, self._timeout_s)
        identity = load_identity(self._identity, "run `ctxcert login`")  # each time, since it is renewed in place
        return dialling.call(self._addresses or identity.addresses, identity.credentials, rpc, self._timeout_s)

    @contextlib.contextmanager
    def _remembering(self, deadline: float) -> Iterator[Floors]:
        with self._lock:
            if not self._memory:
                yield self._floors
                return
            with _locked(self._memory, deadline):
                kept = _read_floors(self._memory)
                self._floors |= {name: max(floor, self._floors.get(name, 0)) for name, floor in kept.items()}
                yield self._floors
                if self._floors != kept:
                    state.write_durably(self._memory, json.dumps(self._floors).encode())


def choice_of(picked: PickResponse, request: PickRequest, keys: signing.Keys, floors: Floors) -> Choice:
    def advice(answer: Answer) -> Advice:
        query = Query()
        query.CopyFrom(request.query)
        query.facts["model_name"] = text_of(answer.facts, "model_name") or ""
        query.ClearField("model")
        # Two cells of one model may both serve, and neither is a replay of the other.
        own = {name: floor for name, floor in floors.items() if name.startswith("cell/")}
        found = advise(answer, query, keys, own, datetime.now(UTC))
        floors.update((name, floor) for name, floor in own.items() if name.startswith("cell/"))
        return found

    offered, needed = [advice(each) for each in picked.serving], max(1, request.min_context)
    refused = [each for each in offered if each.tokens < needed]
    others = [*refused, *map(advice, picked.others)]
    return Choice([each for each in offered if each.tokens >= needed], [*map(advice, picked.fitting)], others)


@contextlib.contextmanager
def _locked(memory: Path, deadline: float) -> Iterator[None]:
    """Several processes may share the file."""
    memory.parent.mkdir(parents=True, exist_ok=True)
    with memory.with_name(memory.name + ".lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ConfigError(f"another process holds {lock.name}") from None
                time.sleep(0.005)
        yield


def _read_floors(memory: Path) -> Floors:
    try:
        floors = json.loads(memory.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        floors = None
    if not isinstance(floors, dict) or any(type(floor) is not int for floor in floors.values()):
        raise ConfigError(f"{memory} is damaged; delete it")
    return floors
