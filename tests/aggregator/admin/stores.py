"""A store that an earlier release wrote."""

import contextlib
import sqlite3
from pathlib import Path

RELEASED = Path(__file__).parents[2] / "recordings" / "stores" / "0.1.0.sql"


def write_released_store(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(RELEASED.read_text())
