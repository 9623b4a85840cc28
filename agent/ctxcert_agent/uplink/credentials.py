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
from ctxcert.system.state import write_durably
from ctxcert.trust.identity import is_due, load_identity
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert_agent.uplink import answer_cache

log = structlog.get_logger()

_REMEDY = "run `ctxcert agent join` with a token from `ctxcert token create`"
_NODE_FILE = "node.json"


@dataclass(frozen=True)
class _Lineage:
    machine: str
    generation: int = 0
    nonce: str = ""
    welcomed: bool = True


def machine_digest() -> str:
    """Empty where the system has no id for itself."""
    text = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            argv = ["/usr/sbin/ioreg", "-rd1", "-c", "IOPlatformExpertDevice"]
            listing = subprocess.run(argv, capture_output=True, text=True, timeout=10).stdout
            text = "".join(re.findall(r'"IOPlatformUUID" = "(.+)"', listing))
        else:
            text = Path("/etc/machine-id").read_text().strip()
    return text and hashlib.sha256(f"ctxcert {text}".encode()).hexdigest()


def begin_lineage(state_dir: Path) -> None:
    try:
        answer_cache.forget(state_dir)
        _save(state_dir, _Lineage(machine_digest()))
    except OSError as error:
        raise ConfigError(f"cannot write to {state_dir}: {error.strerror}", "mend that and join again") from None


def _save(state_dir: Path, lineage: _Lineage) -> None:
    write_durably(state_dir / _NODE_FILE, json.dumps(asdict(lineage)).encode())


class Credentials:
    def __init__(self, state_dir: Path, addresses: Sequence[str] | None = None) -> None:
        self._state_dir = state_dir
        identity = load_identity(state_dir, _REMEDY)
        self.identity = identity.at(addresses or identity.addresses)
        self._is_directed = bool(addresses)
        self.node = identity.name
        try:
            self._lineage = _Lineage(**json.loads((state_dir / _NODE_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise ConfigError(f"{state_dir / _NODE_FILE} is missing or damaged", _REMEDY) from None
        here = machine_digest()
        if here and self._lineage.machine and here != self._lineage.machine:
            raise ConfigError(f"{state_dir} was copied from {self.node}, which is another machine", _REMEDY)

    def channel(self) -> grpc.aio.Channel:
        return self.identity.channel()

    def introduce(self, hello: Hello) -> None:
        """The next generation is on disk before it is used, so that no crash can put us behind the aggregator."""
        if self._lineage.welcomed:
            self._keep(_Lineage(self._lineage.machine, self._lineage.generation + 1, secrets.token_hex(8), False))
        hello.generation, hello.generation_nonce = self._lineage.generation, self._lineage.nonce
        hello.machine = self._lineage.machine

    def try_next_address(self) -> None:
        self.identity = self.identity.at_next_address()

    def welcomed(self, replicas: Sequence[str]) -> None:
        """The address that has just worked is kept, whatever the aggregator calls itself."""
        self._keep(replace(self._lineage, welcomed=True))
        known = list(dict.fromkeys([self.identity.address, *replicas]))
        if replicas and not self._is_directed and set(known) != set(self.identity.addresses):
            self.identity = self.identity.at(known)
            with contextlib.suppress(OSError):
                self.identity.save_addresses(self._state_dir)

    def _keep(self, lineage: _Lineage) -> None:
        with contextlib.suppress(OSError):  # on a full disk we stay at this generation, which is still welcome
            _save(self._state_dir, lineage)
            self._lineage = lineage

    async def renew_if_due(self, now: datetime) -> bool:
        if not is_due(self.identity.certificate, now):
            return False
        try:
            self.identity = await self.identity.renewed(self._state_dir)
        except (grpc.aio.AioRpcError, OSError) as error:
            log.warning(
                "identity not renewed", error=error.details() if isinstance(error, grpc.RpcError) else str(error)
            )
            return False
        log.info("identity renewed", until=self.identity.certificate.not_valid_after_utc.isoformat())
        return True
