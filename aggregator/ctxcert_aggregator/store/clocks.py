"""What time does to the store: expiry, and what an aggregator's clock that was wrong has left behind.

Nobody can tell from one clock whether it is wrong now or was wrong before, so a node's clock is the second witness.
"""

import statistics
from datetime import datetime, timedelta

from ctxcert.answers.freshness import AHEAD_TOLERANCE_S
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert_aggregator.rules.staleness import WRONG_CLOCK, Reason
from ctxcert_aggregator.store import counters, jobs, nodes, records, runs, series, tokens
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import WORK, Sql, moment, moment_or_none, ms, query, transaction

_EXPIRIES_TOLD = "expiries_told_ms"
_AHEAD = timedelta(hours=1)  # a date that is less far ahead does little harm
_LARGE_JUMP_MS = 86_400_000
_MOST_WITNESSES = 25
_HAD_EXPIRED = Reason("it had expired before the aggregator's clock was set back", WRONG_CLOCK)
_FROM_THE_FUTURE = Reason("it was issued while the aggregator's clock was ahead", WRONG_CLOCK)


@transaction
def settle(sql: Sql, now: datetime) -> datetime | None:
    """Announce expiries, undo what a clock that was ahead has done, and return when the next record expires."""
    _announce_expiries(sql, now)
    _end_what_is_dated_ahead(sql, now)
    _correct_joining(sql, now)
    runs.shorten_leases(sql, now, ahead_of=now + _AHEAD)
    if jobs.bring_back(sql, now, ahead_of=now + _AHEAD):
        sql.announce(WORK)
    [first] = sql("SELECT min(expires_ms) AS expires_ms FROM records WHERE latest = 1 AND expires_ms > ?", ms(now))
    return moment_or_none(first.expires_ms)


def _announce_expiries(sql: Sql, now: datetime) -> None:
    """Tell watchers of the records that have expired since the last call. If the clock went back, end those instead.

    Expiry is never stored, so nothing else would tell them, and nothing else keeps those records from coming back.
    """
    told_ms = counters.read(sql, _EXPIRIES_TOLD)
    between = "expires_ms > ? AND expires_ms <= ?"
    if told_ms > ms(now + timedelta(seconds=AHEAD_TOLERANCE_S)):
        records.end(sql, STATUS_STALE, _HAD_EXPIRED, Act(now), between, ms(now), told_ms)
        counters.write(sql, _EXPIRIES_TOLD, ms(now))
    elif expired := sql(f"SELECT DISTINCT node FROM records WHERE latest = 1 AND {between}", told_ms, ms(now)):
        for row in expired:
            nodes.mark_changed(sql, row.node)
        counters.write(sql, _EXPIRIES_TOLD, ms(now))


def _end_what_is_dated_ahead(sql: Sql, now: datetime) -> None:
    """End the records, and withdraw the evidence, that both this clock and their node's take to be from the future."""
    ahead = sql(
        f"SELECT name, inventory FROM nodes WHERE name IN (SELECT node FROM records WHERE {records.VALID_AT}"
        " AND issued_ms > ?)",
        ms(now),
        ms(now + _AHEAD),
    )
    for row in ahead:
        node_time = moment(_sent_ms(row.inventory))
        limit_ms = ms(max(now, node_time) + _AHEAD)
        records.end(sql, STATUS_STALE, _FROM_THE_FUTURE, Act(now), "node = ? AND issued_ms > ?", row.name, limit_ms)
        for opened in sql("SELECT id FROM series WHERE node = ? AND opened_ms > ?", row.name, limit_ms):
            series.withdraw(sql, "id = ?", opened.id)
            jobs.take_off_series(sql, opened.id)


def _correct_joining(sql: Sql, now: datetime) -> None:
    """End the tokens, and date back the removals, that both this clock and the nodes' take to be from the future."""
    limit_ms = ms(now + tokens.MOST_AHEAD)
    ahead = "SELECT 1 FROM tokens WHERE created_ms > ? UNION SELECT 1 FROM nodes WHERE removed_ms > ?"
    if not sql(ahead, limit_ms, limit_ms):
        return
    limit = max(now, _time_by_nodes(sql)) + tokens.MOST_AHEAD
    tokens.end_those_made_after(sql, limit, Act(now))
    nodes.bring_back_removals(sql, now, ahead_of=limit)


def _time_by_nodes(sql: Sql) -> datetime:
    """Return the median time in the nodes' last reports. Without any, it is long ago."""
    rows = sql("SELECT inventory FROM nodes WHERE seen_ms > 0 ORDER BY seen_ms DESC LIMIT ?", _MOST_WITNESSES)
    return moment(statistics.median_high([_sent_ms(row.inventory) for row in rows] or [0]))


def _sent_ms(inventory: bytes | None) -> int:
    """Return the time that a node's clock showed in a stored report."""
    return Inventory.FromString(inventory or b"").sent_at.seconds * 1000


@query
def leads_s(sql: Sql, since: datetime, until: datetime) -> list[float]:
    """Return how far our clock was ahead of each node that last reported in this period."""
    statement = "SELECT seen_ms, inventory FROM nodes WHERE seen_ms >= ? AND seen_ms <= ? LIMIT ?"
    rows = sql(statement, ms(since), ms(until), _MOST_WITNESSES)
    return [(row.seen_ms - _sent_ms(row.inventory)) / 1000 for row in rows]


def hold_back_after_jump(sql: Sql, node: str, inventory: Inventory, now: datetime) -> None:
    """Give a new report a hindrance while our clock has leapt ahead of the node's, since its records would last longer.

    A node whose own clock is behind, or is set back, is measured as usual. So is one whose clock has passed the same
    time as ours, as when the aggregator was off.
    """
    [row] = sql("SELECT seen_ms, inventory, lead_before_jump_ms FROM nodes WHERE name = ?", node)
    lead_ms = ms(now) - inventory.sent_at.seconds * 1000
    before_ms = row.lead_before_jump_ms
    if before_ms is None and row.seen_ms and ms(now) - row.seen_ms > _LARGE_JUMP_MS:
        before_ms = row.seen_ms - _sent_ms(row.inventory)
    if before_ms is not None and lead_ms - max(0, before_ms) > _LARGE_JUMP_MS:
        days = lead_ms / 86_400_000
        inventory.hindrance = f"the aggregator's clock is suddenly {days:.0f} days ahead of its own; set the wrong one"
    else:
        before_ms = None
    if before_ms != row.lead_before_jump_ms:
        nodes.set_lead_before_jump(sql, node, before_ms)


def may_have_jumped(sql: Sql, node: str, now: datetime) -> bool:
    """Return whether a connected node's last report is so old that our clock must have jumped. Its next will tell."""
    [row] = sql("SELECT seen_ms FROM nodes WHERE name = ?", node)
    return bool(row.seen_ms) and ms(now) - row.seen_ms > _LARGE_JUMP_MS
