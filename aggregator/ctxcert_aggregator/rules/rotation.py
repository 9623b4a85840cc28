"""The phases in which the fleet's CA is replaced, and what each CA does in them."""

import functools
from dataclasses import dataclass, field, replace
from datetime import datetime

from cryptography import x509

from ctxcert.rpc.constants import CA_WARNING
from ctxcert.text.times import format_moment
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.certificate_pb2 import Flag


@dataclass(frozen=True)
class StoredCa:
    pem: bytes  # its certificate
    encrypted_key: bytes = field(repr=False)

    @property
    def certificate(self) -> x509.Certificate:
        return _parsed(self.pem)

    @property
    def name(self) -> str:
        """The issuer that its identities state."""
        return self.certificate.subject.rfc4514_string()


_parsed = functools.lru_cache(maxsize=8)(x509.load_pem_x509_certificate)


@dataclass(frozen=True)
class Rotation:
    """The fleet's CAs. In the steady phase there is one, and `old` and `new` are the same."""

    phase: pb.CaPhase.ValueType
    old: StoredCa
    new: StoredCa

    @property
    def shown(self) -> StoredCa:
        """The CA that signs the aggregator's own certificate. It changes last, so a host that slept can catch up."""
        return self.new if self.phase == pb.CA_PHASE_SWITCHED else self.old

    @property
    def target(self) -> StoredCa:
        """The CA that members move to."""
        return self.old if self.phase == pb.CA_PHASE_UNDONE else self.new

    @property
    def trusted(self) -> list[StoredCa]:
        """The CAs that members trust. They keep the old one after a switch, since that may be undone."""
        return [self.old] if self.phase == pb.CA_PHASE_STEADY else [self.old, self.new]

    @property
    def accepted(self) -> list[StoredCa]:
        """The CAs whose identities are let in."""
        return [self.new] if self.phase == pb.CA_PHASE_SWITCHED else self.trusted

    def accepts(self, ca_name: str) -> bool:
        return any(ca.name == ca_name for ca in self.accepted)

    def has_moved(self, ca_name: str) -> bool:
        """Return whether a member is where it should be, given the CA that is noted for it."""
        return ca_name in ("", self.target.name)


def steady(ca: StoredCa) -> Rotation:
    return Rotation(pb.CA_PHASE_STEADY, old=ca, new=ca)


def after(rotation: Rotation, step: pb.CaStep.ValueType, fresh: StoredCa) -> Rotation | None:
    """Return the state after a step, or None if the phase does not allow it. Only a first start uses `fresh`."""
    outcomes = {
        (pb.CA_PHASE_STEADY, pb.CA_STEP_START): replace(rotation, phase=pb.CA_PHASE_STARTED, new=fresh),
        (pb.CA_PHASE_STARTED, pb.CA_STEP_SWITCH): replace(rotation, phase=pb.CA_PHASE_SWITCHED),
        (pb.CA_PHASE_STARTED, pb.CA_STEP_UNDO): replace(rotation, phase=pb.CA_PHASE_UNDONE),
        (pb.CA_PHASE_SWITCHED, pb.CA_STEP_FINISH): steady(rotation.new),
        (pb.CA_PHASE_SWITCHED, pb.CA_STEP_UNDO): replace(rotation, phase=pb.CA_PHASE_STARTED),
        (pb.CA_PHASE_UNDONE, pb.CA_STEP_START): replace(rotation, phase=pb.CA_PHASE_STARTED),
        (pb.CA_PHASE_UNDONE, pb.CA_STEP_FINISH): steady(rotation.old),
    }
    return outcomes.get((rotation.phase, step))


def ca_flags(rotation: Rotation, ca_name: str, now: datetime) -> list[Flag]:
    """Return the flags of a member, given the CA that is noted for it."""
    flags = []
    expires = rotation.shown.certificate.not_valid_after_utc
    if expires - now < CA_WARNING:
        sentence = f"The fleet's CA ends at {format_moment(expires)}; replace it with `ctxcert certs rotate-ca`."
        flags.append(Flag(code="ca_expiring", sentence=sentence))
    if not rotation.has_moved(ca_name):
        flags.append(Flag(code="ca_not_moved", sentence=_not_moved_sentence(rotation, ca_name)))
    return flags


def _not_moved_sentence(rotation: Rotation, ca_name: str) -> str:
    if rotation.accepts(ca_name):
        return "Its CA is being replaced. It moves when it next calls, unless it runs ctxcert 0.2.0; upgrade that."
    if rotation.phase == pb.CA_PHASE_SWITCHED:
        return "It is locked out, since its CA was replaced. Join it again, or run `ctxcert certs rotate-ca undo`."
    return "It is locked out, since its CA was replaced. Join it again."
