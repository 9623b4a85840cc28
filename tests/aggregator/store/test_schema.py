import sqlite3

import pytest

from ctxcert.errors import ConfigError
from ctxcert_aggregator.store.db.sqlite import open_database


def test_a_store_opens_again_with_what_it_held(tmp_path):
    with open_database(tmp_path / "db") as db:
        db.execute("INSERT INTO counters VALUES ('test', 7)")

    with open_database(tmp_path / "db") as db:
        assert db.execute("SELECT value FROM counters WHERE name = 'test'").fetchone()[0] == 7


def test_a_newer_schema_is_refused_and_left_as_it_is(tmp_path):
    with open_database(tmp_path / "db") as db:
        db["_sqlite_migrations"].insert({"migration_set": "ctxcert", "name": "from_the_future", "applied_at": "2030"})
    before = (tmp_path / "db").read_bytes()

    with pytest.raises(ConfigError, match=r"newer ctxcert.*from_the_future"):
        open_database(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == before


def test_another_programs_database_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "db").execute("CREATE TABLE recipes (name)").connection.close()

    with pytest.raises(ConfigError, match="other program's database"):
        open_database(tmp_path / "db")


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "db").write_text("my notes " * 100)

    with pytest.raises(ConfigError, match="not a database"):
        open_database(tmp_path / "db")
