"""The files that mark an aggregator's state directory. Shell completion imports this, so it loads no library."""

from ctxcert_aggregator.store.db.schema import STORE_FILE

__all__ = ["AUTHORITY_FILE", "MOVED_FILE", "STORE_FILE"]

AUTHORITY_FILE = "authority.pem"  # the key and the certificate of the fleet's authority
MOVED_FILE = f"{STORE_FILE}.moved"  # the SQLite store, after the fleet has moved to PostgreSQL
