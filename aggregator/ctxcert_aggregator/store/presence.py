"""Which replica answers for a node. Only that one takes its inventory, judges its evidence and leases its runs."""

from collections.abc import Mapping

from ctxcert_aggregator.store.db.core import WORK, Sql, transaction


@transaction
def report(sql: Sql, enrolments: Mapping[str, str]) -> list[str]:
    """Note the agents that are connected here. Gives those that have since been taken over, removed or replaced."""
    ours = {row.name: row for row in sql("SELECT name, enrolment, connected FROM nodes WHERE replica = ?", sql.replica)}
    for name, row in ours.items():
        if row.connected != (connected := enrolments.get(name) == row.enrolment):
            sql("UPDATE nodes SET connected = ? WHERE name = ?", int(connected), name)
            sql.announce(WORK)
    live = sql.live_replicas()
    for row in sql("SELECT name, replica FROM nodes WHERE name IN (SELECT node FROM jobs WHERE unjudged = 1)"):
        if row.replica not in live:  # its evidence need not wait for its agent to come back
            sql("UPDATE nodes SET replica = ?, connected = 0 WHERE name = ?", sql.replica, row.name)
    return [name for name, enrolment in enrolments.items() if name not in ours or ours[name].enrolment != enrolment]


def connected_elsewhere(sql: Sql) -> set[str]:
    others = sql.live_replicas() - {sql.replica}
    rows = sql("SELECT name, replica FROM nodes WHERE connected = 1") if others else []
    return {row.name for row in rows if row.replica in others}
