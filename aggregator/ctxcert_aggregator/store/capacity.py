"""Reading how much measuring the fleet needs."""

from datetime import datetime

from ctxcert_aggregator.rules.capacity import Capacity, capacity_for
from ctxcert_aggregator.rules.labels import profiles_for
from ctxcert_aggregator.rules.windows import Window
from ctxcert_aggregator.store import coverage, durations
from ctxcert_aggregator.store.db.core import Sql, query


@query
def read(sql: Sql, max_runs: int, windows: list[Window], now: datetime) -> Capacity:
    """Return the runs that the cells need, of all nodes that some profile applies to."""
    in_force = coverage.in_force(sql)
    measured = {node for node, labels in coverage.labels_by_node(sql).items() if profiles_for(in_force, labels)}
    took_ms = [ms for (node, _), ms in durations.last_took_ms(sql).items() if node in measured]
    return capacity_for(took_ms, max_runs, windows, now)
