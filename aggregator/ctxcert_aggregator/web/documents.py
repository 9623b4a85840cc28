"""The dashboard's pages as JSON."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.certificate_pb2 import Flag, Status
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.report import formats
from ctxcert_aggregator.report.figures import words
from ctxcert_aggregator.store.history import Deed, Ending, PastRecord
from ctxcert_aggregator.web.cell_page import CellPage
from ctxcert_aggregator.web.changes import changes_of
from ctxcert_aggregator.web.fleet import Entry, FleetView, NodeView
from ctxcert_aggregator.web.selection import MARKS, Page

Fields = dict[str, Any]
Endings = Mapping[int, Ending]  # by the record's number


def overview(fleet: FleetView, page: Page, endings: Endings) -> str:
    fields = {
        "as_of": fleet.as_of,
        "profiles": fleet.profiles,
        "counts": {mark: page.counts[mark] for mark in MARKS},
        "page": page.selection.page,
        "pages": page.pages,
        "matching_nodes": page.matching,
        "nodes": [_node(node, endings) for node in page.nodes],
    }
    return _dumps(fields)


def cell(page: CellPage) -> str:
    fields: Fields = {
        "cell": _entry(page.entry, page.endings) if page.entry else None,
        "replaces_cell_id": page.replaces_cell_id,
        "history": [_past_record(past) for past in page.history.records],
        "node_actions": [_deed(deed) for deed in page.history.deeds],
    }
    if page.view:
        fields |= formats.json_fields(page.view)
    return _dumps(fields)


def _deed(deed: Deed) -> Fields:
    return {"at": deed.act.now, "actor": deed.act.actor, "action": deed.action, "detail": deed.detail}


def _ending(ending: Ending | None) -> Fields:
    act = ending.act if ending else None
    return {
        "ended_at": act.now if act else None,
        "ended_by": act.actor if act else None,
        "changes": [change._asdict() for change in changes_of(ending)],
    }


def _past_record(past: PastRecord) -> Fields:
    issued = past.issued
    return {
        "sequence": issued.sequence,
        "cell_id": issued.cell_id,
        "status": Status.Name(issued.status),
        "status_reason": issued.status_reason,
        "issued_at": issued.issued_at,
        "expires_at": issued.expires_at,
        "context_when_issued": claim_of(issued),
        "was_provisional": bool(issued.provisional_context),
        "backend": past.backend,
        "users": past.users,
        **_ending(past.ending),
    }


def _node(view: NodeView, endings: Endings) -> Fields:
    node = view.node
    return {
        "name": node.name,
        "state": view.state,
        "version": node.version,
        "labels": dict(sorted(node.labels.items())),
        "seen_at": node.seen_at.ToDatetime(UTC) if node.HasField("seen_at") else None,
        "unacknowledged_samples": view.unacknowledged_samples,
        "flags": _flags(view.flags),
        "cells": [_entry(entry, endings) for entry in view.entries],
    }


def _entry(entry: Entry, endings: Endings) -> Fields:
    return {
        "node": entry.node,
        "cell_id": entry.cell_id,
        "model": entry.model,
        "latency_tier": entry.latency_tier,
        "backend": entry.backend,
        "standing": entry.standing,
        "status_reason": entry.status_reason,
        "sequence": entry.sequence,
        "expires_at": entry.expires_at,
        "certified_context": entry.certified_context,
        "provisional_context": entry.provisional_context,
        "fits_context": entry.fits_context,
        "fits_is_limit": entry.fits_is_limit,
        "scope": entry.scope,
        "users": entry.users,
        "expiring": entry.expiring,
        "downgraded_from": entry.downgraded_from,
        "downgraded_from_sequence": entry.downgraded_from_sequence,
        "job": _job(entry),
        "flags": _flags(entry.flags),
        **_ending(endings.get(entry.sequence or 0)),
    }


def _job(entry: Entry) -> Fields | None:
    job = entry.job
    if job is None:
        return None
    fields: Fields = {
        "state": entry.job_state,
        "level": words(Level, job.level),
        "cause": job.cause,
        "reason": entry.job_reason,
        "waiting": job.waiting,
    }
    if entry.run and entry.job_state == "running":
        fields |= entry.run._asdict()
    return fields


def _flags(flags: Sequence[Flag]) -> list[Fields]:
    return [{"code": flag.code, "sentence": flag.sentence} for flag in flags]


def _dumps(fields: Fields) -> str:
    def format_time(value: datetime) -> str:
        return value.isoformat(timespec="seconds")

    return json.dumps(fields, default=format_time) + "\n"
