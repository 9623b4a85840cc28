"""The store's transactions: one async method each, run in turn on the store's own thread."""

import asyncio
import functools
import json
import sqlite3
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from google.protobuf.json_format import MessageToDict

from ctxcert.errors import CannotMeasure
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_CELL_CHANGED, Sample
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.store.schema import open_database

P = ParamSpec("P")
T = TypeVar("T")


def _transaction(
    body: Callable[Concatenate["Store", P], T],
) -> Callable[Concatenate["Store", P], Awaitable[T]]:
    @functools.wraps(body)
    async def method(store: "Store", /, *args: P.args, **kwargs: P.kwargs) -> T:
        def atomically() -> T:
            with store._db.atomic():
                return body(store, *args, **kwargs)

        try:
            return await asyncio.wrap_future(store._thread.submit(atomically))
        except sqlite3.Error as error:
            raise CannotMeasure(f"the store {store._path} failed: {error}") from None

    return method


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


def _ms(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")

    async def __aenter__(self) -> Self:
        self._db = await asyncio.wrap_future(self._thread.submit(open_database, self._path))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._thread.submit(self._db.close)
        self._thread.shutdown()

    def _sql(self, statement: str, *values: object) -> list[Any]:
        return self._db.execute(statement, values).fetchall()

    @_transaction
    def open_job(
        self, node: str, cell: Cell, profile: Profile, level: Level.ValueType, now: datetime, reuse: timedelta
    ) -> str:
        """The job goes on with the latest series of this cell and workload, if that is younger than `reuse`."""
        key = (
            node,
            cell.id,
            cell.backend_instance,
            json.dumps(MessageToDict(profile.workload), sort_keys=True),
        )
        latest = self._sql(
            "SELECT id FROM series WHERE node = ? AND cell_id = ? AND backend_instance = ? AND workload = ?"
            " AND opened_ms > ? AND opened_ms <= ? ORDER BY opened_ms DESC LIMIT 1",
            *key,
            _ms(now - reuse),
            _ms(now),
        )
        series, job = latest[0][0] if latest else _new_id(), _new_id()
        if not latest:
            self._sql("INSERT INTO series VALUES (?, ?, ?, ?, ?, ?)", series, *key, _ms(now))
        self._sql(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)",
            *(job, series, cell.SerializeToString(), profile.SerializeToString(), level, _ms(now)),
        )
        return job

    @_transaction
    def evidence(self, job: str) -> Evidence:
        [(series, cell, profile, level)] = self._sql(
            "SELECT series_id, cell, profile, level FROM jobs WHERE id = ?", job
        )
        runs = []
        for run_job, run, ending in self._sql(
            "SELECT job_id, run, ending FROM runs WHERE series_id = ? ORDER BY position", series
        ):
            end = RunEnd.FromString(ending or b"")
            runs.append(PastRun(Run.FromString(run), end.error if end.HasField("error") else None, run_job != job))
        samples = self._sql(
            "SELECT sample FROM samples JOIN runs ON runs.id = run_id WHERE series_id = ? AND void = 0"
            " ORDER BY runs.position, samples.position",
            series,
        )
        return Evidence(
            Cell.FromString(cell),
            Profile.FromString(profile),
            level,
            [Sample.FromString(sample) for (sample,) in samples],
            runs,
        )

    @_transaction
    def add_run(self, job: str, planned: Run) -> Run:
        run = Run()
        run.CopyFrom(planned)
        run.id = _new_id()
        self._sql(
            "INSERT INTO runs (id, job_id, series_id, position, run) SELECT ?, id, series_id,"
            " (SELECT count(*) FROM runs WHERE runs.series_id = jobs.series_id), ? FROM jobs WHERE id = ?",
            *(run.id, run.SerializeToString(), job),
        )
        return run

    @_transaction
    def add_sample(self, sample: Sample) -> bool:
        """False when the store already has it."""
        return bool(
            self._sql(
                "INSERT INTO samples VALUES (?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1",
                *(sample.run_id, sample.index, sample.SerializeToString()),
            )
        )

    @_transaction
    def end_run(self, end: RunEnd) -> None:
        """The samples of a run in which the cell changed are kept, but are evidence of nothing."""
        void = int(end.error.kind == ERROR_KIND_CELL_CHANGED)
        self._sql("UPDATE runs SET ending = ?, void = ? WHERE id = ?", end.SerializeToString(), void, end.run_id)

    @_transaction
    def add_record(self, job: str, unnumbered: Record) -> bytes:
        """Number the record and serialise it, once. These bytes are what is stored and served."""
        record = Record()
        record.CopyFrom(unnumbered)
        [(record.sequence,)] = self._sql("UPDATE counters SET value = value + 1 WHERE name = 'record' RETURNING value")
        data = record.SerializeToString(deterministic=True)
        self._sql(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)",
            *(record.sequence, job, record.node, record.cell.id, record.latency_tier, data),
        )
        return data
