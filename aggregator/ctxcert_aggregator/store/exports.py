"""A record with its evidence, as a bundle that can be checked elsewhere."""

import hashlib

from ctxcert.text.times import stamp
from ctxcert.trust import signing
from ctxcert.v1.bundle_pb2 import Bundle, Dossier
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.store import keys, ladders, records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Refused, Sql, query


@query
def bundle(sql: Sql, sequence: int, secret: bytes, act: Act) -> Bundle:
    row = records.find(sql, sequence)
    provenance = Record.FromString(row.record).provenance
    stored_samples, stored_runs = ladders.read_series(sql, row.series_id)
    samples = {f"{sample.run_id}/{sample.index}": sample for sample in stored_samples}
    runs = {past.run.id: past for past in stored_runs}
    if not (samples.keys() >= set(provenance.sample_ids) and runs.keys() >= set(provenance.run_ids)):
        raise Refused(f"the samples of certificate {sequence} were deleted after keep_samples_days")
    dossier = Dossier(
        record_sha256=hashlib.sha256(row.record).digest(),
        samples=[samples[name] for name in provenance.sample_ids],
        status=records.status_of(row, act.now),
        status_reason=row.status_reason,
        exported_at=stamp(act.now),
    )
    for name in provenance.run_ids:
        dossier.runs.add(run=runs[name].run, error=runs[name].error, earlier_job=name in row.earlier_runs.split())
    return Bundle(
        record=keys.envelope(row.record, row.signature),
        dossier=signing.sign(keys.signer(sql, secret), signing.DOSSIER_TYPE, dossier.SerializeToString()),
        endorsements=keys.endorsements(keys.public(sql)),
    )
