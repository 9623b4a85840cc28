"""The text of a service's unit, and telling a unit that ctxcert wrote from one that somebody has edited."""

import hashlib
import re
import sys
import sysconfig
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert_cli.services.service import SYSTEM_ROOT, Service

FILES = Path(__file__).with_name("files")
_USUAL_PROGRAM = "/opt/ctxcert/bin/ctxcert"
# The folders that each unit's sandbox hides.
_HIDDEN = {
    "agent": ["/tmp", "/var/tmp"],
    "aggregator": ["/tmp", "/var/tmp", "/home", "/root", "/run/user"],
}
# The digests of the units that were copied by hand from earlier checkouts. They have no heading.
_EARLIER_UNITS = {"933ae899c3c3a807", "c57f67462e45e446", "bc5b212e457b1261", "aeab51f0f0ddb457"}


def unit_text(service: Service) -> str:
    """Return the unit that runs this installation of ctxcert. Under another root, that in /opt/ctxcert is meant."""
    body = _packaged_unit(service)
    if service.root == SYSTEM_ROOT:
        body = body.replace(_USUAL_PROGRAM, _own_program(service))
    return f"{_heading(body)}\n{body}"


def is_edited(service: Service) -> bool:
    """Return whether the installed unit has somebody's own changes, which must not be lost."""
    if not service.unit.exists():
        return False
    text = service.unit.read_text(errors="replace")
    if text == _packaged_unit(service) or _digest(text) in _EARLIER_UNITS:
        return False
    heading, _, body = text.partition("\n")
    return heading != _heading(body)


def _packaged_unit(service: Service) -> str:
    return (FILES / service.unit.name).read_text()


def _heading(body: str) -> str:
    """Return a unit's first line. Later releases know an unchanged unit by it, so its words must stay."""
    return f"# Written by ctxcert ({_digest(body)}). Make your changes with `systemctl edit`."


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _own_program(service: Service) -> str:
    """Return the path of this `ctxcert`, if the service will be able to run it."""
    program = Path(sysconfig.get_path("scripts"), "ctxcert")
    fix = "install ctxcert into /opt/ctxcert with the system's Python, and run it from there"
    if not program.exists():
        raise ConfigError(f"there is no {program} for the service to run", fix)
    if not re.fullmatch(r"[\w/.+@-]+", str(program)):
        raise ConfigError(f"the path {program} has characters that mean something else in a unit", fix)
    for path in (program.resolve(), Path(sys.executable).resolve()):
        for folder in _HIDDEN[service.kind]:
            if path.is_relative_to(folder):
                raise ConfigError(f"{service.name} could not run {path}, since its sandbox hides {folder}", fix)
    return str(program)
