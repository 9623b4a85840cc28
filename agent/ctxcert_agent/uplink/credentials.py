"""How the agent proves which node it is, and that it is not a copy of that node."""

import contextlib
import hashlib
import json
import re
import secrets
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import grpc
import structlog

from ctxcert.errors import ConfigError
from ctxcert.system.state import NODE_FILE, write_durably
from ctxcert.trust.handshake import handshake_refusal
from ctxcert.trust.identity import CALL_LIMIT_S, load_identity
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.identity_service_pb2 import WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert_agent.uplink import cache_files

log = structlog.get_logger()

_FIX = "run `ctxcert agent join` with a token from `ctxcert token create`"


@dataclass(frozen=True)
class _Lineage:
    """The node's count of its connections. A copy of the state directory falls behind it, and is refused."""

    machine: str
    generation: int = 0
    nonce: str = ""
    welcomed: bool = True  # the aggregator has accepted this generation


def machine_digest() -> str:
    """Return a digest of the system's id for itself. Empty where it has none."""
    try:
        machine_id = _read_machine_id()
    except (OSError, subprocess.SubprocessError):
        return ""
    if not machine_id:
        return ""
    return hashlib.sha256(f"ctxcert {machine_id}".encode()).hexdigest()


def _read_machine_id() -> str:
    if sys.platform == "darwin":
        argv = ["/usr/sbin/ioreg", "-rd1", "-c", "IOPlatformExpertDevice"]
        listing = subprocess.run(argv, capture_output=True, text=True, timeout=10).stdout
        return "".join(re.findall(r'"IOPlatformUUID" = "(.+)"', listing))
    return Path("/etc/machine-id").read_text().strip()


def begin_lineage(state_dir: Path) -> None:
    """Start a state directory afresh after a join: at generation 0, on this machine and with no saved answers."""
    try:
        cache_files.forget_answers(state_dir)
        _save(state_dir, _Lineage(machine_digest()))
    except OSError as error:
        raise ConfigError(f"cannot write to {state_dir}: {error.strerror}", "fix that and join again") from None


def _save(state_dir: Path, lineage: _Lineage) -> None:
    write_durably(state_dir / NODE_FILE, json.dumps(asdict(lineage)).encode())


class Credentials:
    """The node's identity and lineage. `addresses` replaces the aggregator's addresses that were saved with them."""

    def __init__(self, state_dir: Path, addresses: Sequence[str] | None = None) -> None:
        self._state_dir = state_dir
        identity = load_identity(state_dir, _FIX)
        self.identity = identity.at(addresses or identity.addresses)
        self._has_fixed_addresses = bool(addresses)
        self.node = identity.name
        try:
            self._lineage = _Lineage(**json.loads((state_dir / NODE_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise ConfigError(f"{state_dir / NODE_FILE} is missing or damaged", _FIX) from None
        here = machine_digest()
        if here and self._lineage.machine and here != self._lineage.machine:
            raise ConfigError(f"{state_dir} was copied from {self.node}, which is another machine", _FIX)

    def channel(self) -> grpc.aio.Channel:
        return self.identity.channel()

    def introduce(self, hello: Hello) -> None:
        """Write the lineage into a hello, moving to the next generation if the last one was accepted.

        A generation is on disk before it is used, so that no crash can put us behind the aggregator.
        """
        if self._lineage.welcomed:
            generation = self._lineage.generation + 1
            self._set_lineage(replace(self._lineage, generation=generation, nonce=secrets.token_hex(8), welcomed=False))
        hello.generation = self._lineage.generation
        hello.generation_nonce = self._lineage.nonce
        hello.machine = self._lineage.machine

    def try_next_address(self) -> None:
        self.identity = self.identity.at_next_address()

    def welcomed(self, replicas: Sequence[str]) -> None:
        """Note that the hello was accepted, and save the replicas' addresses.

        The address that has just worked is kept too, even if the aggregator does not list it.
        """
        self._set_lineage(replace(self._lineage, welcomed=True))
        if self._has_fixed_addresses or not replicas:
            return
        addresses = list(dict.fromkeys([self.identity.address, *replicas]))  # in order, without repeats
        if set(addresses) != set(self.identity.addresses):
            self.identity = self.identity.at(addresses)
            with contextlib.suppress(OSError):
                self.identity.save_addresses(self._state_dir)

    def _set_lineage(self, lineage: _Lineage) -> None:
        with contextlib.suppress(OSError):  # on a full disk we stay at this generation, which is still accepted
            _save(self._state_dir, lineage)
            self._lineage = lineage

    def has_expired(self, now: datetime) -> bool:
        return self.identity.certificate.not_valid_after_utc < now

    async def handshake_refusal(self) -> str | None:
        """Return why TLS fails with the aggregator at the present address. None if it does not, or that is away."""
        return await handshake_refusal(self.identity, self._state_dir)

    async def renew_if_needed(self, channel: grpc.aio.Channel) -> bool:
        """Ask the aggregator how the identity stands, renew it if needed, and return whether there is a new one.

        Raise AioRpcError or OSError if that fails.
        """
        seen_as = await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest(), timeout=CALL_LIMIT_S)
        if not self.identity.needs_renewal(seen_as):
            return False
        self.identity = await self.identity.renewed(self._state_dir)
        log.info("identity renewed", until=self.identity.certificate.not_valid_after_utc.isoformat())
        return True
