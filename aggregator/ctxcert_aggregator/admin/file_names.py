"""The files that mark an aggregator's state directory. Shell completion imports this, so it loads no library."""

import os
from pathlib import Path

from ctxcert_aggregator.store.db.schema import STORE_FILE

__all__ = ["AUTHORITY_FILE", "MOVED_FILE", "STORE_FILE", "is_initialised"]

AUTHORITY_FILE = "authority.pem"  # the key and the certificate of the fleet's authority
MOVED_FILE = f"{STORE_FILE}.moved"  # the SQLite store, after the fleet has moved to PostgreSQL


def is_initialised(state_dir: Path) -> bool:
    """Return whether a directory holds a fleet's aggregator.

    The authority is written after the store, so a crash before that leaves a directory that can be set up again.
    """
    return os.path.exists(state_dir / AUTHORITY_FILE)  # noqa: PTH110 - Path.exists raises where it may not look
