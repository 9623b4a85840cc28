"""The dashboard's pages as JSON."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ctxcert.v1.certificate_pb2 import Flag, Status
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.report import formats
from ctxcert_aggregator.report.figures import words
from ctxcert_aggregator.report.view import RecordView
from ctxcert_aggregator.store.overview import Issued
from ctxcert_aggregator.web.fleet import Entry, Fleet, Host
from ctxcert_aggregator.web.selection import MARKS, Page

Fields = dict[str, Any]


def overview(fleet: Fleet, page: Page) -> str:
    paging = {"page": page.selection.page, "pages": page.pages, "matching_nodes": page.matching}
    counts = {mark: page.counts[mark] for mark in MARKS}
    nodes = [_host(host) for host in page.hosts]
    return _dumps({"as_of": fleet.as_of, "profiles": fleet.profiles, "counts": counts, **paging, "nodes": nodes})


def cell(entry: Entry | None, finding: RecordView | None, history: Sequence[Issued]) -> str:
    past = [
        {
            "sequence": each.sequence,
            "cell_id": each.cell_id,
            "status": Status.Name(each.status),
            "status_reason": each.status_reason,
            "issued_at": each.issued_at,
            "expires_at": each.expires_at,
            "context_when_issued": each.certified_context or each.provisional_context,
            "was_provisional": bool(each.provisional_context),
        }
        for each in history
    ]
    return _dumps(
        {"cell": entry and _entry(entry), "history": past} | (formats.json_fields(finding) if finding else {})
    )


def _host(host: Host) -> Fields:
    node = host.node
    return {
        "name": node.name,
        "state": host.state,
        "version": node.version,
        "labels": dict(sorted(node.labels.items())),
        "seen_at": node.seen_at.ToDatetime(UTC) if node.HasField("seen_at") else None,
        "unacknowledged_samples": host.unacknowledged_samples,
        "flags": _flags(host.flags),
        "cells": [_entry(entry) for entry in host.entries],
    }


def _entry(entry: Entry) -> Fields:
    fields = vars(entry) | {"flags": _flags(entry.flags)}
    if job := entry.job:
        fields["job"] = {
            "state": entry.work,
            "level": words(Level, job.level),
            "cause": job.cause,
            "waiting": job.waiting,
        }
    return fields


def _flags(flags: Sequence[Flag]) -> list[Fields]:
    return [{"code": flag.code, "sentence": flag.sentence} for flag in flags]


def _dumps(fields: Fields) -> str:
    def moment(value: datetime) -> str:
        return value.isoformat(timespec="seconds")

    return json.dumps(fields, default=moment) + "\n"
