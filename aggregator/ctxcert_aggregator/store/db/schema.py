"""The store's tables, as migrations that SQLite and PostgreSQL share."""

STORE_FILE = "ctxcert.db"

# Releases up to 0.2.0 stored only sentences. These statements are part of a migration, and are idempotent, so that
# they can also be run on rows that were copied from an older store. Status 2 is stale.
FILL_REASON_CODES = (
    """UPDATE records SET reason_code = 'cell_changed'
        WHERE reason_code = '' AND status = 2 AND substr(status_reason, 1, 16) = 'the cell changed'""",
    """UPDATE records SET reason_code = 'unreadable'
        WHERE reason_code = '' AND status = 2 AND substr(status_reason, 1, 23) = 'the cell cannot be read'""",
    """UPDATE records SET reason_code = 'not_offered'
        WHERE reason_code = '' AND status = 2 AND status_reason = 'the node no longer offers this model'""",
    """UPDATE cells SET outage_code = 'unreadable'
        WHERE outage_code = '' AND substr(outage, 1, 23) = 'the cell cannot be read'""",
    "UPDATE cells SET outage_code = 'unreachable' WHERE outage_code = '' AND outage <> ''",
)

# Released migrations never change; a new one goes at the end.
MIGRATIONS = {
    "create_tables": (
        """CREATE TABLE tokens (
            id TEXT PRIMARY KEY,
            secret_digest TEXT NOT NULL UNIQUE,
            role INTEGER NOT NULL,
            name TEXT NOT NULL,
            uses_left BIGINT NOT NULL,
            expires_ms BIGINT NOT NULL,
            created_ms BIGINT NOT NULL,
            created_by TEXT NOT NULL
        )""",
        # Everyone who has joined. An identity is good only while it carries its node's enrolment.
        """CREATE TABLE nodes (
            name TEXT PRIMARY KEY,
            role INTEGER NOT NULL,
            state INTEGER NOT NULL,
            enrolment TEXT NOT NULL DEFAULT '',
            token_id TEXT,
            key_pin TEXT,
            identity_expires_ms BIGINT,
            generation BIGINT NOT NULL DEFAULT 0,
            generation_nonce TEXT NOT NULL DEFAULT '',
            copy_seen_ms BIGINT,
            removed_ms BIGINT,
            hello BLOB,
            inventory BLOB,
            seen_ms BIGINT
        )""",
        # Only the cells that exist now. Records and jobs keep their own copies.
        """CREATE TABLE cells (
            node TEXT NOT NULL REFERENCES nodes (name),
            cell_id TEXT NOT NULL,
            backend TEXT NOT NULL,
            model TEXT NOT NULL,
            cell BLOB NOT NULL,
            needs_window INTEGER NOT NULL,
            outage TEXT NOT NULL,
            PRIMARY KEY (node, cell_id)
        )""",
        "CREATE TABLE profiles (name TEXT PRIMARY KEY, profile BLOB NOT NULL)",
        # The samples that may be judged together: one workload on one life of one cell.
        """CREATE TABLE series (
            id TEXT PRIMARY KEY,
            node TEXT NOT NULL,
            cell_id TEXT NOT NULL,
            backend_instance TEXT NOT NULL,
            workload TEXT NOT NULL,
            opened_ms BIGINT NOT NULL,
            withdrawn INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX series_by_cell ON series (node, cell_id, opened_ms)",
        # One cell to be certified under one profile. It gets its series when it first runs.
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY,
            node TEXT NOT NULL REFERENCES nodes (name),
            cell_id TEXT NOT NULL,
            profile_name TEXT NOT NULL,
            profile BLOB NOT NULL,
            level INTEGER NOT NULL,
            cause TEXT NOT NULL,
            queued_ms BIGINT NOT NULL,
            evidence_since_ms BIGINT NOT NULL DEFAULT 0,
            ignores_windows INTEGER NOT NULL DEFAULT 0,
            crashes INTEGER NOT NULL DEFAULT 0,
            series_id TEXT REFERENCES series (id),
            cell BLOB,
            unjudged INTEGER NOT NULL DEFAULT 0,
            not_before_ms BIGINT NOT NULL DEFAULT 0,
            setback TEXT NOT NULL DEFAULT '',
            failures INTEGER NOT NULL DEFAULT 0,
            deferred_since_ms BIGINT
        )""",
        "CREATE UNIQUE INDEX jobs_by_cell ON jobs (node, cell_id, profile_name)",
        # A run is open until it has an ending. `job_id` names the job that its failures count against, if any.
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            node TEXT NOT NULL,
            job_id TEXT REFERENCES jobs (id) ON DELETE SET NULL,
            series_id TEXT NOT NULL REFERENCES series (id),
            position INTEGER NOT NULL,
            run BLOB NOT NULL,
            result_class INTEGER NOT NULL,
            leased_ms BIGINT NOT NULL,
            lease_ends_ms BIGINT NOT NULL,
            ending BLOB,
            void INTEGER NOT NULL DEFAULT 0,
            UNIQUE (series_id, position)
        )""",
        "CREATE UNIQUE INDEX one_open_run_a_node ON runs (node) WHERE ending IS NULL",
        "CREATE INDEX runs_by_job ON runs (job_id)",
        """CREATE TABLE samples (
            run_id TEXT NOT NULL REFERENCES runs (id),
            position INTEGER NOT NULL,
            sample BLOB NOT NULL,
            PRIMARY KEY (run_id, position)
        )""",
        # `record` never changes. The other columns are its status, and copies of the fields that queries need.
        """CREATE TABLE records (
            sequence BIGINT PRIMARY KEY,
            series_id TEXT NOT NULL REFERENCES series (id),
            node TEXT NOT NULL,
            cell_id TEXT NOT NULL,
            model TEXT NOT NULL,
            profile_name TEXT NOT NULL,
            level INTEGER NOT NULL,
            certified_context INTEGER NOT NULL,
            provisional_context INTEGER NOT NULL,
            issued_ms BIGINT NOT NULL,
            renew_ms BIGINT NOT NULL,
            expires_ms BIGINT NOT NULL,
            measuring_ms BIGINT NOT NULL,
            latest INTEGER NOT NULL,
            status INTEGER NOT NULL,
            status_reason TEXT NOT NULL,
            record BLOB NOT NULL
        )""",
        "CREATE UNIQUE INDEX latest_records ON records (node, cell_id, profile_name) WHERE latest = 1",
        "CREATE INDEX records_by_model ON records (node, model, profile_name, sequence)",
        "CREATE INDEX records_by_cell ON records (cell_id, sequence)",
        """CREATE TABLE audit (
            sequence BIGINT PRIMARY KEY,
            at_ms BIGINT NOT NULL,
            actor TEXT NOT NULL,
            action TEXT NOT NULL,
            node TEXT NOT NULL,
            detail TEXT NOT NULL
        )""",
        "CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
        "INSERT INTO counters VALUES ('record', 0), ('audit', 0)",
    ),
    "publish_records": (
        # `private` is encrypted, and only the newest key has it.
        "CREATE TABLE signing_keys (position BIGINT PRIMARY KEY, public BLOB NOT NULL, private BLOB)",
        "ALTER TABLE records ADD COLUMN signature BLOB",
        # The ids of the runs that the judge was told belonged to an earlier job.
        "ALTER TABLE records ADD COLUMN earlier_runs TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE records ADD COLUMN ended_revision BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE nodes ADD COLUMN revision BIGINT NOT NULL DEFAULT 0",
        "CREATE INDEX records_by_end ON records (ended_revision)",
        "CREATE INDEX records_by_expiry ON records (expires_ms) WHERE latest = 1",
        "CREATE INDEX nodes_by_revision ON nodes (revision)",
        "INSERT INTO counters VALUES ('revision', 0), ('key', 0), ('expiries_told_ms', 0)",
    ),
    "share_between_replicas": (
        # The process that judges the node's evidence and leases its runs, and whether its agent is connected there.
        "ALTER TABLE nodes ADD COLUMN replica TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE nodes ADD COLUMN connected INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX latest_records_by_node ON records (node, expires_ms) WHERE latest = 1",
    ),
    "add_reason_codes": (
        # The codes of rules/staleness.py, beside the sentences in `status_reason` and `outage`.
        "ALTER TABLE records ADD COLUMN reason_code TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE cells ADD COLUMN outage_code TEXT NOT NULL DEFAULT ''",
        *FILL_REASON_CODES,
    ),
    "note_lacked_abilities": (
        # The abilities for which the job's next run was refused, with spaces between. It waits for an agent with them.
        "ALTER TABLE jobs ADD COLUMN lacked_abilities TEXT NOT NULL DEFAULT ''",
    ),
    "keep_spot_checks": (
        # One row for each cell that has been confirmed. `run` is the check to lease, and `samples` a SpotSamples.
        """CREATE TABLE spots (
            node TEXT NOT NULL,
            cell_id TEXT NOT NULL,
            run BLOB NOT NULL,
            samples BLOB NOT NULL,
            kept INTEGER NOT NULL DEFAULT 0,
            taken_ms BIGINT,
            skipped_because TEXT NOT NULL DEFAULT '',
            skipped_since_ms BIGINT,
            PRIMARY KEY (node, cell_id)
        )""",
        # The SpotSamples that a record was judged with, if there were any.
        """CREATE TABLE judged_spots (
            sequence BIGINT PRIMARY KEY REFERENCES records (sequence),
            samples BLOB NOT NULL
        )""",
    ),
    "review_old_series": (
        # The version of the judge that opened the series, or that has reviewed it since. See store/upgrades.py.
        "ALTER TABLE series ADD COLUMN reviewed_by INTEGER NOT NULL DEFAULT 1",
    ),
    "borrow_evidence": (
        # How many runs its series had when the job took it. They count only once fresh turns agree with them.
        "ALTER TABLE jobs ADD COLUMN stored_runs INTEGER NOT NULL DEFAULT 0",
        # 1 when the job was queued to judge a valid record's samples under a changed profile.
        "ALTER TABLE jobs ADD COLUMN rejudges INTEGER NOT NULL DEFAULT 0",
        # `confirmation` is the number of the fully confirmed record that this one rests on, which may be its own.
        # `lent` is a Dossier with only the basis and the pool. Records up to release 0.2.0 have no row.
        """CREATE TABLE borrowings (
            sequence BIGINT PRIMARY KEY REFERENCES records (sequence),
            confirmation BIGINT,
            confirmed_ms BIGINT,
            judge_version INTEGER NOT NULL,
            of_other_node INTEGER NOT NULL,
            lent BLOB NOT NULL
        )""",
        "CREATE INDEX borrowings_by_confirmation ON borrowings (confirmation)",
        "CREATE INDEX latest_records_by_cell ON records (cell_id, profile_name) WHERE latest = 1",
        # The probe scores of each series that has a record, as PooledProbes.
        "CREATE TABLE probe_scores (series_id TEXT PRIMARY KEY REFERENCES series (id), scores BLOB NOT NULL)",
        "CREATE INDEX series_by_cell_id ON series (cell_id, opened_ms)",
    ),
    "index_confirmations": (
        # Identical nodes share a cell id. With these, finding a job's basis reads no more rows in a larger fleet.
        "ALTER TABLE borrowings ADD COLUMN cell_id TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE borrowings ADD COLUMN profile_name TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX confirmations ON borrowings (cell_id, profile_name, confirmed_ms) WHERE confirmation = sequence",
        "CREATE INDEX records_by_profile ON records (node, cell_id, profile_name, sequence)",
        "DROP INDEX latest_records_by_cell",
    ),
    "keep_lineages": (
        # A cell's time in a lineage, which is numbered within its node. `last_record` is NULL until the cell leaves,
        # and `latest` marks the last cell to have come. store/stays.py fills the table for an older store.
        """CREATE TABLE stays (
            node TEXT NOT NULL,
            lineage INTEGER NOT NULL,
            cell_id TEXT NOT NULL,
            model TEXT NOT NULL,
            backend TEXT NOT NULL,
            cell BLOB NOT NULL,
            since_ms BIGINT NOT NULL,
            latest INTEGER NOT NULL,
            last_record BIGINT,
            PRIMARY KEY (node, cell_id, lineage)
        )""",
        "CREATE INDEX present_stays ON stays (node, lineage) WHERE last_record IS NULL",
        "CREATE INDEX audit_by_node_and_action ON audit (node, action, sequence)",
    ),
    "note_clock_jumps": (
        # Set while our clock has jumped ahead of the node's: how far ahead it was before. See store/clocks.py.
        "ALTER TABLE nodes ADD COLUMN lead_before_jump_ms BIGINT",
    ),
    "rotate_the_ca": (
        # One row. The next CA exists only during a rotation. Certificates are PEM, and keys are encrypted.
        """CREATE TABLE authorities (
            id INTEGER PRIMARY KEY,
            phase INTEGER NOT NULL,
            certificate BLOB NOT NULL,
            private BLOB NOT NULL,
            next_certificate BLOB,
            next_private BLOB
        )""",
        # The name of the CA whose identity the member last showed. Empty means the fleet's first CA.
        "ALTER TABLE nodes ADD COLUMN ca TEXT NOT NULL DEFAULT ''",
    ),
    "index_for_one_node": (
        # A series' id is random, so the first entries of a cell are a fair sample of the nodes that have it.
        "CREATE INDEX peer_records ON records (cell_id, series_id) WHERE latest = 1",
        "CREATE INDEX audit_by_node ON audit (node, sequence)",
        # Deleting a series looks for the records on it.
        "CREATE INDEX records_by_series ON records (series_id)",
    ),
}

# Each table's primary key. A table comes after those that it refers to.
TABLES = {
    "counters": "name",
    "authorities": "id",
    "tokens": "id",
    "nodes": "name",
    "cells": "node, cell_id",
    "stays": "node, cell_id, lineage",
    "profiles": "name",
    "series": "id",
    "jobs": "id",
    "runs": "id",
    "samples": "run_id, position",
    "records": "sequence",
    "spots": "node, cell_id",
    "judged_spots": "sequence",
    "borrowings": "sequence",
    "probe_scores": "series_id",
    "audit": "sequence",
    "signing_keys": "position",
}
