"""An aggregator's state directory as a whole: making one, backing it up, and restoring it."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import BinaryIO

from ctxcert import state
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert_aggregator.authority import AUTHORITY_FILE, create_authority, load_authority
from ctxcert_aggregator.judge.policy import DEFAULT_PROFILE, built_in_profiles
from ctxcert_aggregator.store import policy, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.core import Store
from ctxcert_aggregator.store.schema import STORE_FILE


def is_initialised(state_dir: Path) -> bool:
    """The authority is written last, so a crash before it leaves a directory that can be set up again."""
    return os.path.exists(state_dir / AUTHORITY_FILE)  # noqa: PTH110 - Path.exists raises where it may not look


async def initialise(state_dir: Path, act: Act) -> None:
    with state.own(state_dir):
        async with Store(state_dir / STORE_FILE) as store:
            profiles = await policy.profiles(store) or [built_in_profiles()[DEFAULT_PROFILE]]
            await policy.apply(store, profiles, LEVEL_FULL, act)
        try:
            create_authority(state_dir, act.now)
        except OSError as error:
            raise CannotMeasure(f"cannot write to {state_dir}: {error.strerror}") from None


def back_up(state_dir: Path, archive: Path, act: Act) -> None:
    load_authority(state_dir)
    if archive.resolve().parent == state_dir.resolve():
        raise ConfigError("a backup does not belong in the state directory; name a file elsewhere")
    try:
        with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".partial-") as scratch:
            copy = Path(scratch) / STORE_FILE
            upkeep.snapshot(state_dir / STORE_FILE, copy, act)
            with state.replacing(archive) as partial, tarfile.open(partial, "w:gz") as tar:
                tar.add(copy, STORE_FILE)
                tar.add(state_dir / AUTHORITY_FILE, AUTHORITY_FILE)
    except OSError as error:
        raise CannotMeasure(f"cannot write {archive}: {error.strerror}") from None


async def restore(state_dir: Path, archive: BinaryIO, act: Act) -> None:
    with state.own(state_dir):
        if is_initialised(state_dir) or (state_dir / STORE_FILE).exists():
            raise ConfigError(f"{state_dir} holds an aggregator already; move its files away first")
        with tempfile.TemporaryDirectory(dir=state_dir, prefix=".partial-") as name:
            scratch = Path(name)
            _unpack(archive, scratch)
            load_authority(scratch)
            async with Store(scratch / STORE_FILE) as store:
                await upkeep.recover(store, act)
            for leftover in state_dir.glob(f"{STORE_FILE}-*"):  # another store's journal would be played into this one
                leftover.unlink()
            for file in (STORE_FILE, AUTHORITY_FILE):
                (scratch / file).replace(state_dir / file)


def _unpack(archive: BinaryIO, folder: Path) -> None:
    try:
        with tarfile.open(fileobj=archive, mode="r:gz") as tar:
            for name in (STORE_FILE, AUTHORITY_FILE):
                with state.replacing(folder / name) as partial, partial.open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(name) or io.BytesIO(), file)
        archive.seek(0)
        with gzip.open(archive) as whole:  # only reading to the end checks the sum
            while whole.read(1 << 20):
                pass
    except (tarfile.TarError, KeyError, EOFError, zlib.error, gzip.BadGzipFile):
        raise ConfigError("that file is not a whole backup from `ctxcert aggregator backup`") from None
    except OSError as error:
        raise CannotMeasure(f"cannot unpack the backup: {error.strerror}") from None
