"""Reading which of the fleet's profiles apply to which node."""

from collections.abc import Mapping, Sequence

from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.rules.labels import applies, profiles_for
from ctxcert_aggregator.store.db.core import Sql, query
from ctxcert_aggregator.store.rows import among


def in_force(sql: Sql) -> list[Profile]:
    """Return the fleet's profiles, in order of name."""
    return [Profile.FromString(row.profile) for row in sql("SELECT profile FROM profiles ORDER BY name")]


def labels_by_node(sql: Sql, nodes: Sequence[str] = ()) -> dict[str, Mapping[str, str]]:
    """Return the labels of each node whose agent has connected, unless it was removed."""
    where = f"hello IS NOT NULL AND state <> ? AND {among('name', nodes)}"
    rows = sql(f"SELECT name, hello FROM nodes WHERE {where}", NODE_STATE_REMOVED, *nodes)
    return {row.name: Hello.FromString(row.hello).labels for row in rows}


def profiles_of(sql: Sql, node: str) -> list[Profile]:
    """Return the profiles that apply to a node, without their labels. The node need not exist."""
    profiles = in_force(sql)
    if not any(profile.labels for profile in profiles):
        return profiles
    rows = sql("SELECT hello FROM nodes WHERE name = ? AND hello IS NOT NULL", node)
    hello = Hello.FromString(rows[0].hello) if rows else Hello()
    return profiles_for(profiles, hello.labels)


def left_out(sql: Sql, nodes: Sequence[str] = ()) -> set[tuple[str, str]]:
    """Return the names of each node and profile where the node lacks a label that the profile asks for."""
    labelled = [profile for profile in in_force(sql) if profile.labels]
    if not labelled:
        return set()
    pairs = set()
    for node, labels in labels_by_node(sql, nodes).items():
        pairs.update({(node, profile.name) for profile in labelled if not applies(profile, labels)})
    return pairs


@query
def unmatched(sql: Sql, profiles: Sequence[Profile]) -> list[str]:
    """Return the names of the profiles that ask for labels which no node has."""
    of_nodes = labels_by_node(sql).values()
    labelled = [profile for profile in profiles if profile.labels]
    return [profile.name for profile in labelled if not any(applies(profile, labels) for labels in of_nodes)]
