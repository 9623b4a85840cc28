"""This node's answers: as the aggregator last told them, less those whose cell the agent no longer sees."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import grpc
import structlog
from google.protobuf.message import Message

from ctxcert.answers import choose
from ctxcert.answers.servicer import Context
from ctxcert.facts import changed_facts, offering, only_versions_differ, text_of
from ctxcert.rpc.network import OUTAGES, problems_of
from ctxcert.rpc.refusals import REMOVED
from ctxcert.system.state import write_durably
from ctxcert.trust import signing
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.answer_pb2 import STATE_REVOKED, STATE_STALE, Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import Update
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.sample_pb2 import Sample

log = structlog.get_logger()

TOLD_FILE, SEEN_FILE = "certificates.pb", "cells.pb"
_ENDED_KEPT = 1000


class Certificates:
    def __init__(self, node: str, state_dir: Path, keys_file: Path) -> None:
        self._node, self._state_dir, self._keys_file = node, state_dir, keys_file
        self._told = Update.FromString(_read(state_dir / TOLD_FILE))
        self._seen = Inventory.FromString(_read(state_dir / SEEN_FILE))
        if self._told.node != node:
            self._told.Clear()
        self._view: list[Answer] = []
        self._looked = asyncio.Event()  # the host may have changed while the agent was down
        self._watchers: set[asyncio.Event] = set()
        self._publish_keys()

    @property
    def cursor(self) -> int:
        return self._told.cursor

    def take(self, update: Update) -> None:
        """From the aggregator."""
        if not update.node:
            return
        ended = {each.sequence: each for each in (*self._told.ended, *update.ended)}
        self._told = Update(
            node=update.node,
            answers=update.answers,
            ended=list(ended.values())[-_ENDED_KEPT:],
            cursor=update.cursor,
            keys=update.keys,
        )
        _keep(self._state_dir / TOLD_FILE, self._told)
        self._publish_keys()
        self._refresh()

    def disown(self, refusal: str) -> None:
        """The aggregator is there and will not talk to us, so a revocation would never arrive."""
        removed, told = REMOVED in refusal, Update(node=self._told.node, keys=self._told.keys)
        for each in self._told.answers:
            if each.sequence:
                state = STATE_REVOKED if removed else STATE_STALE
                each = choose.voided(each, state, f"The aggregator refuses this node: {refusal}")
                each.status = STATUS_REVOKED if removed else each.status
            told.answers.append(each)
        if told != self._told:
            self._told = told
            _keep(self._state_dir / TOLD_FILE, told)
            self._refresh()

    def see(self, reports: Sequence[BackendReport]) -> None:
        """From the agent's own checks, one report for each backend."""
        before = {backend.name: backend.cells for backend in self._seen.backends}
        seen = Inventory()
        for report in reports:
            seen.backends.add(name=report.name, cells=_still_there(report, before.get(report.name, ())))
        if _ids(seen) != _ids(self._seen) or not self._looked.is_set():
            self._seen = seen
            _keep(self._state_dir / SEEN_FILE, seen)
            self._looked.set()
            self._refresh()

    def _refresh(self) -> None:
        reports = [each for backend in self._seen.backends for each in backend.cells]
        unreadable = {each.cell.id: each.check.error.message for each in reports if each.HasField("check")}
        self._view = [
            _stale(each, f"the cell cannot be read: {unreadable[each.cell_id]}")
            if each.sequence and each.cell_id in unreadable
            else each
            for each in _as_seen(self._node, self._told.answers, {each.cell.id: each.cell for each in reports})
        ]
        for watcher in self._watchers:
            watcher.set()

    def _publish_keys(self) -> None:
        if self._told.keys:
            try:
                write_durably(self._keys_file, signing.keys_pem(self._told.keys).encode(), mode=0o644)
            except OSError as error:
                log.error("cannot write the signing keys", path=str(self._keys_file), error=error.strerror)

    async def scope(self, node: str, context: Context) -> str:
        if node not in ("", self._node):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"this agent answers only for {self._node}")
        if not self._told.node:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the agent has not yet heard from the aggregator")
        return self._node

    async def nodes(self, first: str) -> Sequence[str]:
        return [self._node]

    async def answers(self, node: str) -> Sequence[Answer]:
        await self._looked.wait()
        return self._view

    async def keys(self) -> Sequence[SigningKey]:
        return self._told.keys

    async def updates(self, node: str, cursor: int, context: Context) -> AsyncIterator[Update]:
        self._watchers.add(wake := asyncio.Event())
        try:
            await self._looked.wait()
            while True:
                wake.clear()
                told, view = self._told, self._view
                ended = [each for each in told.ended if 0 < cursor < each.cursor]
                cursor = told.cursor or cursor
                yield Update(node=node, answers=view, ended=ended, cursor=cursor, caught_up=True, keys=told.keys)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(choose.seconds_to_next_lapse(view)):
                        await wake.wait()
        finally:
            self._watchers.discard(wake)


def _still_there(report: BackendReport, before: Sequence[CellReport]) -> list[CellReport]:
    """A backend that is away has not changed, and modeld asks before it answers anyone.

    A cell that cannot be read may well be serving too. It is kept with the error as its check, until it is read again.
    """
    cells = {text_of(each.cell.facts, "model_name"): CellReport(cell=each.cell) for each in report.cells}
    for each in before:
        model = text_of(each.cell.facts, "model_name") or ""
        if model not in cells and (problems := problems_of(report, model)):
            fault = next((problem for problem in problems if problem.kind not in OUTAGES), None)
            cells[model] = CellReport(cell=each.cell, check=Sample(error=fault)) if fault else each
    return list(cells.values())


def _ids(seen: Inventory) -> list[tuple[str, str, bool]]:
    return [(backend.name, each.cell.id, each.HasField("check")) for backend in seen.backends for each in backend.cells]


def _as_seen(node: str, told: Sequence[Answer], cells: dict[str, Cell]) -> Iterator[Answer]:
    """A cell that the aggregator has yet to hear of gets an answer too, or its twin would answer in its place."""
    lost = {}
    for each in told:
        if each.cell_id in cells or not each.current:
            yield each
        else:
            lost[offering(each.facts), each.latency_tier, each.cell_id] = each
    known = {each.cell_id for each in told if each.current}
    profiles = sorted({each.latency_tier for each in told if each.current}) or [""]
    for cell in (cell for cell in cells.values() if cell.id not in known):
        for profile in profiles:
            key = next((key for key in lost if key[:2] == (offering(cell.facts), profile)), None)
            answer = _after_change(lost.pop(key), cell) if key else choose.never_measured()
            yield choose.about(answer, node, cell, profile)
    for each in lost.values():
        if each.sequence:
            gone = _stale(each, "the agent no longer sees this cell")
            gone.current = False
            yield gone


def _stale(before: Answer, why: str) -> Answer:
    if before.state == STATE_REVOKED:
        return choose.copy_of(before)
    return choose.voided(before, STATE_STALE, f"Certificate {before.sequence} is stale: {why}")


def _after_change(before: Answer, cell: Cell) -> Answer:
    if not before.sequence:
        return choose.never_measured()
    old = Cell(facts=before.facts)
    answer = _stale(before, f"the cell changed: {', '.join(changed_facts(old, cell))}")
    if only_versions_differ(old, cell):
        answer.provisional_context = max(before.certified_context, before.provisional_context)
    return answer


def _read(path: Path) -> bytes:
    """A file that is damaged reads as empty."""
    try:
        data = path.read_bytes()
    except OSError:
        return b""
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        log.error("a cache file is damaged, and is ignored", path=str(path))
        return b""
    return data[32:]


def _keep(path: Path, message: Message) -> None:
    data = message.SerializeToString()
    try:
        write_durably(path, hashlib.sha256(data).digest() + data)
    except OSError as error:
        log.error("cannot write a cache file", path=str(path), error=error.strerror)
        with contextlib.suppress(OSError):  # after a restart, the old one would undo a revocation
            path.unlink()


def forget(state_dir: Path) -> None:
    """On joining, since what is kept may be of another fleet."""
    (state_dir / TOLD_FILE).unlink(missing_ok=True)
