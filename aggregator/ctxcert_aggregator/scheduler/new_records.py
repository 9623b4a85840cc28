"""Making the record that some evidence supports, with all that is stored beside it."""

from datetime import datetime

from ctxcert.v1.bundle_pb2 import Dossier
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.judge.samples import pool
from ctxcert_aggregator.rules import outcomes, spot_checks
from ctxcert_aggregator.store.records import NewRecord


def new_record(evidence: Evidence, node: str, now: datetime) -> NewRecord:
    record = issue_record(evidence, node, now)
    return NewRecord(
        record,
        measuring_ms=outcomes.measuring_ms(evidence),
        earlier_runs=[past.run.id for past in evidence.runs if past.earlier_job],
        lent=Dossier(basis=evidence.basis, pool=evidence.pool),
        scores=pool.own_scores(evidence),
        spots=evidence.spots,
        spot_check=spot_checks.run_for(record, evidence),
    )
