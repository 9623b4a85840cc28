"""An aggregator's state directory as a whole: making one, moving its store, backing it up, and restoring it."""

import gzip
import io
import shutil
import tarfile
import tempfile
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.system import state
from ctxcert.v1.admin_service_pb2 import AuditEntry
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert_aggregator.admin import decisions
from ctxcert_aggregator.admin.authority import create_authority, load_authority
from ctxcert_aggregator.admin.file_names import AUTHORITY_FILE, MOVED_FILE, STORE_FILE, is_initialised
from ctxcert_aggregator.policy.profiles import DEFAULT_PROFILE, built_in_profiles
from ctxcert_aggregator.store import keys, policy, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.copying import copy_store
from ctxcert_aggregator.store.db.core import Store

_SMALLEST_STORE_BYTES = 512  # one page. SQLite takes a file of no bytes, or of one, for a new database
_RESTORE = "name the fleet's `database`, or restore a backup into an empty folder"


def act_of(user: str) -> Act:
    """Return the entry for the audit log when a user of this host acts now, on the files and not through a call."""
    return Act(datetime.now(UTC), f"local:{user}")


def store_of(state_dir: Path, database: str | None) -> Path | str:
    """Return the fleet's store: a SQLite file, or the URL of a database.

    There must be exactly one. A second, or an empty one, would give out the same sequence numbers again.
    """
    file = state_dir / STORE_FILE
    if database and file.exists():
        raise ConfigError(
            f"the config has a `database`, and the fleet is in {file}", "run `ctxcert aggregator move-store`"
        )
    if database:
        return database
    if not file.exists():
        raise ConfigError(f"{file} is missing", _RESTORE)
    if file.stat().st_size < _SMALLEST_STORE_BYTES:
        raise ConfigError(f"{file} is empty or cut short", _RESTORE)
    return file


async def check_holds_fleet(store: Store, location: Path | str) -> None:
    """Refuse a store that was never set up, or has been emptied. Every fleet has a profile."""
    if await policy.profiles(store):
        return
    if isinstance(location, Path):
        raise ConfigError(f"{location} holds no fleet", _RESTORE)
    raise ConfigError("the database holds no fleet; check its URL, or restore a backup into it")


async def initialise(state_dir: Path, act: Act, database: str | None = None) -> None:
    """Make a new fleet's store, its first policy, its authority and its signing key."""
    with state.own(state_dir):
        async with Store(database or state_dir / STORE_FILE) as store:
            if database and await keys.listed(store):
                raise ConfigError(
                    "the database holds a fleet already",
                    f"to add a replica, copy {AUTHORITY_FILE} from the first into {state_dir}",
                )
            profiles = await policy.profiles(store) or [built_in_profiles()[DEFAULT_PROFILE]]
            await policy.apply(store, profiles, LEVEL_FULL, act)
            try:
                create_authority(state_dir, act.now)
            except OSError as error:
                raise CannotMeasure(f"cannot write to {state_dir}: {error.strerror}") from None
            await keys.prepare(store, load_authority(state_dir).secret, act)


def move_store(state_dir: Path, database: str, act: Act) -> dict[str, int]:
    """Copy the SQLite store into an empty database and set the file aside. Return the rows copied, by table."""
    load_authority(state_dir)  # raises unless this is an aggregator's directory
    file = state_dir / STORE_FILE
    with state.own(state_dir):
        if not file.exists():
            raise ConfigError(f"there is no {file} to move")
        counts = copy_store(store_of(state_dir, database=None), database, act)
        file.replace(state_dir / MOVED_FILE)
    return counts


def back_up(state_dir: Path, archive: Path, act: Act, database: str | None = None) -> None:
    """Write the store and the authority to an archive. It holds a SQLite store, whichever database the fleet is in."""
    load_authority(state_dir)  # raises unless this is an aggregator's directory
    if archive.resolve().parent == state_dir.resolve():
        raise ConfigError("a backup does not belong in the state directory", "name a file elsewhere")
    try:
        with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".partial-") as scratch:
            copy = Path(scratch) / STORE_FILE
            store = store_of(state_dir, database)
            if isinstance(store, Path):
                upkeep.snapshot(store, copy, act)
            else:
                upkeep.note_backup(store, act)
                copy_store(store, copy)
            with state.replacing(archive) as partial, tarfile.open(partial, "w:gz") as tar:
                tar.add(copy, STORE_FILE)
                tar.add(state_dir / AUTHORITY_FILE, AUTHORITY_FILE)
    except OSError as error:
        raise CannotMeasure(f"cannot write {archive}: {error.strerror}") from None


async def restore(state_dir: Path, archive: BinaryIO, act: Act, database: str | None = None) -> list[AuditEntry] | None:
    """Fill an empty state directory from a backup. Nothing is moved into place until the whole backup is checked.

    Return the decisions that were taken after the backup, or None if the directory does not have the file of them.
    """
    with state.own(state_dir):
        if is_initialised(state_dir) or (state_dir / STORE_FILE).exists():
            raise ConfigError(
                f"{state_dir} holds an aggregator already", f"move {STORE_FILE} and {AUTHORITY_FILE} away first"
            )
        with tempfile.TemporaryDirectory(dir=state_dir, prefix=".partial-") as name:
            scratch = Path(name)
            _unpack(archive, scratch)
            decided = decisions.read(decisions.file_in(state_dir, load_authority(scratch)))
            last_decided = max((entry.sequence for entry in decided or ()), default=0)
            async with Store(scratch / STORE_FILE) as store:
                if not await policy.profiles(store):
                    raise ConfigError("the store in that backup holds no fleet", "restore an earlier one")
                last_backed_up = await upkeep.recover(store, act, last_decided)
            for leftover in state_dir.glob(f"{STORE_FILE}-*"):  # another store's journal would be played into this one
                leftover.unlink()
            if database:
                copy_store(scratch / STORE_FILE, database)
            else:
                (scratch / STORE_FILE).replace(state_dir / STORE_FILE)
            (scratch / AUTHORITY_FILE).replace(state_dir / AUTHORITY_FILE)
    if decided is None:
        return None
    return [entry for entry in decided if entry.sequence > last_backed_up]


def _unpack(archive: BinaryIO, folder: Path) -> None:
    try:
        with tarfile.open(fileobj=archive, mode="r:gz") as tar:
            for name in (STORE_FILE, AUTHORITY_FILE):
                with state.replacing(folder / name) as partial, partial.open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(name) or io.BytesIO(), file)
        archive.seek(0)
        with gzip.open(archive) as whole:  # gzip verifies its checksum only at the end
            while whole.read(1 << 20):
                pass
    except (tarfile.TarError, KeyError, EOFError, zlib.error, gzip.BadGzipFile):
        raise ConfigError("that file is not a whole backup from `ctxcert aggregator backup`") from None
    except OSError as error:
        raise CannotMeasure(f"cannot unpack the backup: {error.strerror}") from None
