"""The fleet's CAs as this replica uses them. It follows the store, and so each step of a rotation."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

import structlog

from ctxcert.text.times import stamp
from ctxcert.v1.admin_service_pb2 import CaRotation, RotateCaRequest
from ctxcert.v1.agent_service_pb2 import AggregatorMessage
from ctxcert_aggregator.admin.authority import Authority, ServerTrust, new_authority, open_authority
from ctxcert_aggregator.rules.rotation import Rotation, StoredCa
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import authorities
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import EVERY_NODE, Store, StoreFailed

log = structlog.get_logger()

_AFTER_FAILURE_S = 5


class FleetCas:
    """`secret` opens the keys in the store. The other attributes are as of the last `refresh`."""

    def __init__(self, store: Store, sessions: Sessions, secret: bytes, rotation: Rotation) -> None:
        self._store = store
        self._sessions = sessions
        self.secret = secret
        self._adopt(rotation)

    def _adopt(self, rotation: Rotation) -> None:
        self.rotation = rotation
        self.shown = open_authority(rotation.shown, self.secret)
        self.target = open_authority(rotation.target, self.secret)
        self.trusted_pem = _joined(rotation.trusted).decode()
        self.server_trust = ServerTrust(self.shown, _joined(rotation.accepted))

    async def refresh(self) -> None:
        """Read the CAs from the store. If they have changed, tell each agent here, or hang up on it."""
        rotation = await authorities.read(self._store)
        if rotation == self.rotation:
            return
        self._adopt(rotation)
        for node, session in list(self._sessions.items()):
            if rotation.accepts(session.ca):
                session.send(AggregatorMessage(check_identity=True))
            else:
                log.error("agent locked out, since its CA was replaced", node=node)
                self._sessions.hang_up_left_behind(node)

    async def follow(self) -> None:
        """Refresh whenever another replica may have taken a step, until cancelled."""
        changed = asyncio.Event()

        def hear(subject: str) -> None:
            if subject == EVERY_NODE:
                changed.set()

        self._store.listeners.append(hear)
        while True:
            changed.clear()
            try:
                await self.refresh()
            except StoreFailed as error:
                log.error("the fleet's CAs cannot be read", error=str(error))
                await asyncio.sleep(_AFTER_FAILURE_S)
            else:
                await changed.wait()

    async def rotate(self, request: RotateCaRequest, act: Act) -> CaRotation:
        """Take the step that a request names, if any, and return how far the rotation has come."""
        if request.step:
            fresh = new_authority(act.now).stored(self.secret)
            await authorities.take_step(self._store, request, fresh, act)
        await self.refresh()
        return CaRotation(
            phase=self.rotation.phase,
            pin=self.shown.pin,
            expires_at=stamp(self.shown.certificate.not_valid_after_utc),
            not_moved=await authorities.not_moved(self._store, datetime.now(UTC)),
        )


async def open_cas(store: Store, sessions: Sessions, first: Authority) -> FleetCas:
    """Return the fleet's CAs. `first` is the one in the state directory, which is the CA until it is replaced."""
    await authorities.prepare(store, first.stored(first.secret))
    return FleetCas(store, sessions, first.secret, await authorities.read(store))


def _joined(cas: Iterable[StoredCa]) -> bytes:
    return b"".join(ca.pem for ca in cas)
