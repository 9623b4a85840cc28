# Prometheus alert rules for a ctxcert aggregator. docs/reference/dashboard.md explains the metrics.
# Every replica exports the whole fleet, so each rule drops `instance`: one trouble is then one alert.
groups:
  - name: ctxcert
    rules:
      - alert: CtxcertCertificateExpiring
        # Renewal is queued 15 days before expiry, so it has been held up for over a week.
        expr: max without (instance) (ctxcert_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.node }} ({{ $labels.profile }}) expires within a week, or has expired"
          description: "`ctxcert nodes list` says why its renewal waits."

      - alert: CtxcertCertificateDowngraded
        expr: max without (instance) (ctxcert_certificate_downgraded) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.node }} ({{ $labels.profile }}) serves less context than before"
          description: "The dashboard's note on the downgrade links the two records, and shows what changed."

      - alert: CtxcertCertificateStale
        # A day lets a nightly maintenance window pass. The range bridges a restart of the aggregator.
        expr: max without (instance) (last_over_time(ctxcert_certificate_stale[30m])) == 1
        for: 1d
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.node }} ({{ $labels.profile }}) has been stale or revoked for a day"
          description: "The dashboard and `ctxcert nodes list` say why its new measurement waits."

      - alert: CtxcertLongDeferred
        # The flag itself is raised after a day.
        expr: max without (instance) (ctxcert_node_flag{flag="long_deferred"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A backend on {{ $labels.node }} has been in use at every try for a day"
          description: "Give it a quieter maintenance window, or a drain command."

      - alert: CtxcertAgentSilent
        # The flag itself is raised after 15 minutes.
        expr: max without (instance) (ctxcert_node_flag{flag="silent"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} does not report"
          description: "Its certificates stay valid, but nothing checks them. Run `ctxcert doctor` there."

      - alert: CtxcertSpoolGrowing
        # A sample or two are in flight during any run. A backlog stops rising when its run ends, and is then stuck.
        expr: >-
          (max without (instance) (ctxcert_agent_unacknowledged_samples) > 5)
          >= max without (instance) (ctxcert_agent_unacknowledged_samples offset 10m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Samples are piling up in the spool on {{ $labels.node }}"
          description: "The aggregator has not stored them. Look at its log and its disk, and at the link between them."

      - alert: CtxcertMetricsMissing
        # None of the rules above can fire without them.
        expr: absent(ctxcert_build_info)
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "No ctxcert aggregator is being scraped"
          description: "It is down, cannot read its store, or refuses the scraper's token."

      - alert: CtxcertCaExpiring
        # A rotation waits for every member, and some call seldom.
        expr: min without (instance) (ctxcert_ca_expiry_timestamp_seconds) - time() < 180 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The fleet's CA ends within 180 days, and every link with it"
          description: "Replace it with `ctxcert certs rotate-ca`."

      - alert: CtxcertTooFewRuns
        # The last fifth of the cap is for upgrades, retries and the runs that make way for users.
        expr: max without (instance) (ctxcert_max_runs_needed_ratio) > 0.8
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "max_runs is too low to keep the fleet's certificates current"
          description: "The last line of `ctxcert nodes list` says how many runs at once the fleet needs."
