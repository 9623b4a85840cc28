"""Judging the stored samples under a new policy, before it is applied."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.judge.climb import stored
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.rules import outcomes
from ctxcert_aggregator.scheduler.new_records import new_record
from ctxcert_aggregator.store import policy
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.policy import Affected, Successor


async def judge_again(
    store: Store, affected: Sequence[Affected], level: Level.ValueType, *, dry_run: bool
) -> list[Successor]:
    """Give each change the context that its samples settle, if they do. Return the records that need no fresh turn.

    A dry run returns none.
    """
    successors = []
    for item in affected:
        evidence = await policy.evidence_for(store, item, level, datetime.now(UTC))
        if evidence is None:
            continue
        successor = await asyncio.to_thread(_settle, evidence, item.change.node)
        if successor is None:
            continue
        item.change.after_context = claim_of(successor.new.record)
        if not dry_run and await asyncio.to_thread(stored.recheck, evidence) is None:
            successors.append(successor)
    return successors


def _settle(evidence: Evidence, node: str) -> Successor | None:
    """Return the record that the evidence gives, or None if more has to be measured."""
    ladder = climb_ladder(evidence)
    if ladder.needs:
        return None
    return Successor(
        new=new_record(evidence, node, datetime.now(UTC)),
        replaces=evidence.rejudged.sequence if evidence.rejudged else None,
        fault=outcomes.lowest_fault(ladder),
        is_leak=any(sample.company.facts_of_others for sample in evidence.samples),
    )
