# For `promtool test rules`. Time starts at 0. The node `fine` must never raise an alert.
rule_files: [../../../deploy/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - { series: 'ctxcert_build_info{version="1"}', values: "1x24" }
      - { series: 'ctxcert_certificate_expiry_timestamp_seconds{node="fine"}', values: "1296000x24" }
      - { series: 'ctxcert_certificate_expiry_timestamp_seconds{node="soon"}', values: "518400x24" }
      - { series: 'ctxcert_certificate_expiry_timestamp_seconds{node="past"}', values: "1x24" }
      - { series: 'ctxcert_certificate_downgraded{node="fine"}', values: "0x24" }
      - { series: 'ctxcert_certificate_downgraded{node="less"}', values: "0 1x23" }
      - { series: 'ctxcert_node_flag{node="fine",flag="clock"}', values: "1x24" }
      - { series: 'ctxcert_node_flag{node="busy",flag="long_deferred"}', values: "1x24" }
      - { series: 'ctxcert_node_flag{node="gone",flag="silent"}', values: "1x24" }
      # A few samples are in flight during any run, and a backlog that drains is no trouble.
      - { series: 'ctxcert_agent_unacknowledged_samples{node="fine"}', values: "0 1 0 2 0 1 0 1 2 3 0 1 2 90-5x11" }
      - { series: 'ctxcert_agent_unacknowledged_samples{node="clogged"}', values: "0+5x24" }
      - { series: 'ctxcert_agent_unacknowledged_samples{node="stuck"}', values: "0 40x23" }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname, node) (max_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="CtxcertCertificateExpiring",node="soon"}', value: 1 }
          - { labels: '{alertname="CtxcertCertificateExpiring",node="past"}', value: 1 }
          - { labels: '{alertname="CtxcertCertificateDowngraded",node="less"}', value: 1 }
          - { labels: '{alertname="CtxcertLongDeferred",node="busy"}', value: 1 }
          - { labels: '{alertname="CtxcertAgentSilent",node="gone"}', value: 1 }
          - { labels: '{alertname="CtxcertSpoolGrowing",node="clogged"}', value: 1 }
          - { labels: '{alertname="CtxcertSpoolGrowing",node="stuck"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - { labels: '{alertname="CtxcertMetricsMissing"}', value: 1 }
  # Two replicas, of which the first is lost after 75 minutes.
  - interval: 5m
    input_series:
      - { series: 'ctxcert_build_info{instance="a",version="1"}', values: "1x15" }
      - { series: 'ctxcert_build_info{instance="b",version="1"}', values: "1x24" }
      - { series: 'ctxcert_certificate_expiry_timestamp_seconds{instance="a",node="n"}', values: "1x15" }
      - { series: 'ctxcert_certificate_expiry_timestamp_seconds{instance="b",node="n"}', values: "1x24" }
      - { series: 'ctxcert_certificate_downgraded{instance="a",node="n"}', values: "1x15" }
      - { series: 'ctxcert_certificate_downgraded{instance="b",node="n"}', values: "1x24" }
      - { series: 'ctxcert_node_flag{instance="a",node="n",flag="long_deferred"}', values: "1x15" }
      - { series: 'ctxcert_node_flag{instance="b",node="n",flag="long_deferred"}', values: "1x24" }
      - { series: 'ctxcert_node_flag{instance="a",node="n",flag="silent"}', values: "1x15" }
      - { series: 'ctxcert_node_flag{instance="b",node="n",flag="silent"}', values: "1x24" }
      - { series: 'ctxcert_agent_unacknowledged_samples{instance="a",node="n"}', values: "9x15" }
      - { series: 'ctxcert_agent_unacknowledged_samples{instance="b",node="n"}', values: "9x24" }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{ labels: "{}", value: 5 }]
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: [{ labels: "{}", value: 5 }]
  # A day and a half. The second replica says the same, and nothing is scraped for ten minutes of `restarted`.
  - interval: 5m
    input_series:
      - { series: 'ctxcert_certificate_stale{instance="a",node="fine"}', values: "0x432" }
      - { series: 'ctxcert_certificate_stale{instance="a",node="overnight"}', values: "1x200 0x231" }
      - { series: 'ctxcert_certificate_stale{instance="a",node="twice"}', values: "1x200 0 1x230" }
      - { series: 'ctxcert_certificate_stale{instance="a",node="stuck"}', values: "1x432" }
      - { series: 'ctxcert_certificate_stale{instance="b",node="stuck"}', values: "1x432" }
      - { series: 'ctxcert_certificate_stale{instance="a",node="restarted"}', values: "1x200 stale _ 1x229" }
      - { series: 'ctxcert_certificate_stale{instance="a",node="measured"}', values: "1x320 0x111" }
    promql_expr_test:
      - expr: ALERTS{alertname="CtxcertCertificateStale",alertstate="firing"}
        eval_time: 23h
        exp_samples: []
      - expr: count by (node) (max_over_time(ALERTS{alertname="CtxcertCertificateStale",alertstate="firing"}[36h]))
        eval_time: 36h
        exp_samples:
          - { labels: '{node="stuck"}', value: 1 }
          - { labels: '{node="restarted"}', value: 1 }
          - { labels: '{node="measured"}', value: 1 }
      - expr: count by (node) (ALERTS{alertname="CtxcertCertificateStale",alertstate="firing"})
        eval_time: 36h
        exp_samples:
          - { labels: '{node="stuck"}', value: 1 }
          - { labels: '{node="restarted"}', value: 1 }
  # The CA ends 180 days and an hour after the start. Both replicas say so.
  - interval: 5m
    input_series:
      - { series: 'ctxcert_ca_expiry_timestamp_seconds{instance="a"}', values: "15555600x36" }
      - { series: 'ctxcert_ca_expiry_timestamp_seconds{instance="b"}', values: "15555600x36" }
    promql_expr_test:
      - expr: count(ALERTS{alertname="CtxcertCaExpiring"})
        eval_time: 55m
        exp_samples: []
      - expr: count(ALERTS{alertname="CtxcertCaExpiring",alertstate="firing"})
        eval_time: 130m
        exp_samples: [{ labels: "{}", value: 1 }]
  # Two fleets, of which one needs nearly all of its cap on runs.
  - interval: 5m
    input_series:
      - { series: 'ctxcert_build_info{version="1"}', values: "1x24" }
      - { series: 'ctxcert_max_runs_needed_ratio{job="fine"}', values: "0.7x24" }
      - { series: 'ctxcert_max_runs_needed_ratio{job="tight"}', values: "0.9x24" }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: [{ labels: '{alertname="CtxcertTooFewRuns",job="tight"}', value: 1 }]
