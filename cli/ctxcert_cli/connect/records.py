"""Finding the record that a user names: in `certify`'s store, in a fleet, or in a file."""

import contextlib
import re
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ctxcert.errors import ConfigError
from ctxcert.v1.admin_service_pb2 import GetCertificateRequest, GetCertificateResponse
from ctxcert_aggregator.admin.local_store import LocalStore, open_store
from ctxcert_aggregator.report.view import RecordView
from ctxcert_cli.connect import admin_client
from ctxcert_cli.connect.paths import default_state_dir
from ctxcert_cli.connect.record_file import read_record_file
from ctxcert_cli.connect.state_dirs import StateDir, default_admin_dir, resolve

if TYPE_CHECKING:
    from ctxcert_aggregator.admin.local_store import Issued

UNWATCHED = "Nothing watches this machine between runs of certify, so a later change to it does not show here."
_NUMBERED = re.compile(r"(?:(?P<scope>local|fleet):)?(?P<number>[0-9]{1,10})")


class RecordFinder:
    """Finds records for one command. It opens `certify`'s store when first needed, and closes it on exit."""

    def __init__(self, state_dir: Path | None) -> None:
        self._named = resolve(state_dir) if state_dir else None
        self._local, self._fleet = _local_and_fleet(self._named)
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def find(self, name: str) -> RecordView:
        """Return the record that is called `latest`, `previous`, a number, or a file's name."""
        if name in ("latest", "previous"):
            return self._from_store(self._number_by_age(name))
        match = _NUMBERED.fullmatch(name)
        if not match:
            return read_record_file(name)
        number = int(match["number"])
        scope = match["scope"] or self._default_scope(number)
        if scope == "fleet":
            return self._from_fleet(number)
        if not any(each.sequence == number for each in self._issued_in(self._local)):
            raise ConfigError(
                f"there is no record {number} in {self._local.path}", "`ctxcert report --list` shows their numbers"
            )
        return self._from_store(number)

    def issued(self) -> "list[Issued]":
        """Return the records that `certify` has issued, oldest first. There is at least one."""
        return self._issued_in(self._named or self._local)

    @cached_property
    def _store(self) -> LocalStore:
        return self._cleanup.enter_context(open_store(self._local.path))

    def _issued_in(self, state_dir: StateDir) -> "list[Issued]":
        if state_dir.leads_to_fleet:
            raise ConfigError(
                f"{state_dir.path} leads to a fleet", "name a certificate by its number in `ctxcert certs list`"
            )
        issued = self._store.issued() if state_dir.has_store else []
        if not issued:
            raise ConfigError(
                f"{state_dir.path} holds no record",
                "run `ctxcert certify`, pass --state-dir, or name a file or fleet:NUMBER",
            )
        return issued

    def _default_scope(self, number: int) -> str:
        """Return whether a bare number means a `local` record or one of the `fleet`."""
        if self._named:
            return "fleet" if self._named.leads_to_fleet else "local"
        if not self._fleet.leads_to_fleet:
            return "local"
        if self._local.has_store:
            raise ConfigError(
                "this host has both its own records and a fleet's", f"say local:{number} or fleet:{number}"
            )
        return "fleet"

    def _number_by_age(self, name: str) -> int:
        *earlier, latest = self.issued()
        if name == "latest":
            return latest.sequence
        alike = [each for each in earlier if each.model == latest.model and each.profile_name == latest.profile_name]
        if not alike:
            raise ConfigError(
                f"{self._local.path} holds only one record of {latest.model} under the profile {latest.profile_name}"
            )
        return (self._of_same_backend(alike, latest) or alike)[-1].sequence

    def _of_same_backend(self, earlier: "list[Issued]", latest: "Issued") -> "list[Issued]":
        """Return the records that are not known to be of another host, or of a server at another address."""
        backends = self._store.backends_by_cell(latest.node, latest.model)
        own = backends.get(latest.cell_id, set())
        of_node = [each for each in earlier if each.node == latest.node]
        return [each for each in of_node if each.cell_id not in backends or backends[each.cell_id] & own]

    def _from_store(self, number: int) -> RecordView:
        return RecordView.of(self._store.certificate(number), datetime.now(UTC), UNWATCHED)

    def _from_fleet(self, number: int) -> RecordView:
        if number >= 2**32:
            raise ConfigError(f"there is no certificate {number}", "`ctxcert certs list` shows their numbers")
        request = GetCertificateRequest(sequence=number)
        response = admin_client.ask(self._fleet.path, "GetCertificate", request, GetCertificateResponse)
        return RecordView.of(response.certificate, datetime.now(UTC))


def _local_and_fleet(named: StateDir | None) -> tuple[StateDir, StateDir]:
    """Return `certify`'s state directory and the one that leads to the fleet. --state-dir replaces whichever it is.

    One that is neither replaces both, so that a typing error cannot give another fleet's certificate.
    """
    if named is None:
        return resolve(default_state_dir()), resolve(default_admin_dir())
    if named.leads_to_fleet:
        return resolve(default_state_dir()), named
    if named.has_store:
        return named, resolve(default_admin_dir())
    return named, named
