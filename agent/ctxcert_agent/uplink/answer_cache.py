"""This node's answers, kept so that the agent can serve them while the aggregator is away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import grpc
import structlog

from ctxcert.answers import freshness, states
from ctxcert.answers.servicer import Context
from ctxcert.system import wall_clock
from ctxcert.system.state import write_durably
from ctxcert.trust import signing
from ctxcert.v1.agent_service_pb2 import BackendReport, Inventory
from ctxcert.v1.answer_pb2 import STATE_REVOKED, STATE_STALE, Answer, Statement
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import Update
from ctxcert.v1.envelope_pb2 import Envelope, SigningKey
from ctxcert_agent.uplink import cache_files, former_cells
from ctxcert_agent.uplink.local_view import after_restart, corrected_answers, local_cells_after, outline

log = structlog.get_logger()

_ENDED_KEPT = 1000


class AnswerCache:
    """What the aggregator last sent and the cells that the agent last saw. It is the socket's `AnswerSource`."""

    def __init__(self, node: str, state_dir: Path, keys_file: Path) -> None:
        self._node = node
        self._keys_file = keys_file
        self._received_file = state_dir / cache_files.RECEIVED_FILE
        self._local_cells_file = state_dir / cache_files.LOCAL_CELLS_FILE
        self._received = Update.FromString(cache_files.read(self._received_file))
        self._local_cells = after_restart(Inventory.FromString(cache_files.read(self._local_cells_file)))
        self._former_file = state_dir / cache_files.FORMER_CELLS_FILE
        self._former = Inventory.FromString(cache_files.read(self._former_file))
        self._statement_file = state_dir / cache_files.STATEMENT_FILE
        self._statement = Envelope.FromString(cache_files.read(self._statement_file))  # newer than the answers' own
        if self._received.node != node:
            self._received.Clear()
        self._answers: list[Answer] = []
        # Nothing is served before the first check, since the host may have changed while the agent was down.
        self._has_checked = asyncio.Event()
        self._watchers: set[asyncio.Event] = set()
        self._statement_watchers: set[asyncio.Event] = set()
        self._publish_keys()

    @property
    def cursor(self) -> int:
        return self._received.cursor

    def receive(self, update: Update) -> None:
        """Take an update from the aggregator."""
        if update.HasField("statement"):
            self._take_statement(update.statement)
        if not update.node:
            return
        self._forget_statement()
        ended_by_sequence = {ended.sequence: ended for ended in [*self._received.ended, *update.ended]}
        self._received = Update(
            node=update.node,
            answers=_without_future_statements(update.answers),
            ended=list(ended_by_sequence.values())[-_ENDED_KEPT:],
            cursor=update.cursor,
            keys=update.keys,
        )
        cache_files.write(self._received_file, self._received)
        self._publish_keys()
        self._refresh()

    def _take_statement(self, envelope: Envelope) -> None:
        """Put a new statement beside the answers that it lists."""
        if _is_from_the_future(Statement.FromString(envelope.payload)):
            return
        self._statement = envelope
        cache_files.write(self._statement_file, envelope)
        self._answers = freshness.with_statement(self._answers, envelope)
        for watcher in self._statement_watchers:
            watcher.set()

    def _forget_statement(self) -> None:
        self._statement = Envelope()
        with contextlib.suppress(OSError):  # one that stays only makes the answers that it lists look older
            self._statement_file.unlink()

    def void_all(self, refusal: str, *, removed: bool) -> None:
        """Make every record stale, or revoked if the node was removed from the fleet.

        The aggregator is there and refuses this node, so a revocation would never arrive.
        """
        voided = Update(node=self._received.node, keys=self._received.keys)
        for answer in self._received.answers:
            voided.answers.append(_after_refusal(answer, refusal, removed=removed))
        if voided != self._received:
            self._received = voided
            cache_files.write(self._received_file, voided)
            self._refresh()

    def update_cells(self, reports: Sequence[BackendReport]) -> None:
        """Take the result of the agent's own checks, one report for each backend."""
        local_cells = local_cells_after(reports, self._local_cells)
        if self._has_checked.is_set() and outline(local_cells) == outline(self._local_cells):
            return
        former = former_cells.after_change(self._former, self._local_cells, local_cells, self._received.answers)
        if former != self._former:
            self._former = former
            cache_files.write(self._former_file, former)
        self._local_cells = local_cells
        cache_files.write(self._local_cells_file, local_cells)
        self._has_checked.set()
        self._refresh()

    def _refresh(self) -> None:
        self._answers = corrected_answers(self._node, self._received.answers, self._local_cells, self._former)
        self._answers = freshness.with_statement(self._answers, self._statement)
        for watcher in self._watchers:
            watcher.set()

    def _publish_keys(self) -> None:
        """Write the signing keys to the file that local readers verify with."""
        if not self._received.keys:
            return
        try:
            write_durably(self._keys_file, signing.keys_pem(self._received.keys).encode(), mode=0o644)
        except OSError as error:
            log.error("cannot write the signing keys", path=str(self._keys_file), error=error.strerror)

    async def scope(self, node: str, context: Context) -> str:
        if node not in ("", self._node):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"this agent answers only for {self._node}")
        if not self._received.node:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the agent has not yet heard from the aggregator")
        return self._node

    async def nodes(self, first: str) -> Sequence[str]:
        return [self._node]

    async def answers(self, node: str) -> Sequence[Answer]:
        await self._has_checked.wait()
        return self._answers

    async def keys(self) -> Sequence[SigningKey]:
        return self._received.keys

    async def updates(self, node: str, cursor: int, context: Context, *, statements: bool) -> AsyncIterator[Update]:
        changed = asyncio.Event()
        self._watchers.add(changed)
        if statements:
            self._statement_watchers.add(changed)
        try:
            await self._has_checked.wait()
            while True:
                changed.clear()
                answers = self._answers
                newly_ended = [ended for ended in self._received.ended if 0 < cursor < ended.cursor]
                cursor = self._received.cursor or cursor
                keys = self._received.keys
                now = datetime.now(UTC)
                next_lapse = wall_clock.after(now, states.seconds_to_next_lapse(answers, now))
                yield Update(node=node, answers=answers, ended=newly_ended, cursor=cursor, caught_up=True, keys=keys)
                await wall_clock.wait_until(next_lapse, changed.wait)
        finally:
            self._watchers.discard(changed)
            self._statement_watchers.discard(changed)


def _is_from_the_future(dated: Answer | Statement) -> bool:
    """Return whether a statement is dated ahead of this clock. If it were kept, it would one day pass for fresh."""
    if not dated.HasField("stated_at") or freshness.age_of(dated, datetime.now(UTC)) is not None:
        return False
    log.warning("a statement is dated in the future; check the clocks", stated_at=dated.stated_at.ToJsonString())
    return True


def _without_future_statements(answers: Sequence[Answer]) -> Sequence[Answer]:
    """Return the answers of one update without their statement, which they share, if that is from the future."""
    if any(_is_from_the_future(answer) for answer in answers):
        for answer in answers:
            answer.ClearField("statement")
            answer.ClearField("stated_at")
    return answers


def _after_refusal(answer: Answer, refusal: str, *, removed: bool) -> Answer:
    if not answer.sequence:
        return answer
    if answer.state == STATE_REVOKED and not removed:  # that says more than stale
        return answer
    reason = f"The aggregator refuses this node: {refusal}"
    if not removed:
        return states.voided(answer, STATE_STALE, reason)
    revoked = states.voided(answer, STATE_REVOKED, reason)
    revoked.status = STATUS_REVOKED
    return revoked
