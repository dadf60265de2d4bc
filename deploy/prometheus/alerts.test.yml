# promtool test rules deploy/prometheus/alerts.test.yml
# A series has one sample a minute. Each alert is tried in the minute before it fires, in the
# minute that it fires, and beside a case that must stay quiet.
rule_files: [alerts.yml]
tests:
  - name: nine hours of peak and the drain after them page nobody
    interval: 1m
    input_series:
      - {series: 'up{job="lowtide"}', values: 1x720}
      - {series: 'lowtide_backlog_jobs{provider="p",reason="peak"}', values: 0+10x539 0x180}
      - {series: 'lowtide_backlog_jobs{provider="p",reason="rate"}', values: 0x539 5400-100x54 0x125}
      - {series: 'lowtide_runnable_age_seconds{provider="p"}', values: 0x539 0+60x53 0x126}
      - {series: 'lowtide_backlog_jobs{provider="p",reason="delayed"}', values: 0+10x720}
      - {series: 'lowtide_backlog_jobs{provider="p",reason="budget"}', values: 0+10x720}
      - {series: 'lowtide_provider_workers{provider="p"}', values: 0x539 1x180}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[12h])
        eval_time: 12h
        exp_samples: []

  - name: a deadline is at risk, beside a fleet whose last jobs end just then
    interval: 1m
    input_series:
      - {series: 'lowtide_at_risk_jobs{job="late",instance="a"}', values: 0x9 40x10}
      - {series: 'lowtide_at_risk_jobs{job="late",instance="b"}', values: 0x9 40x10}
      - {series: 'lowtide_at_risk_jobs{job="in-time"}', values: 0x9 3 1 0x8}
    alert_rule_test:
      - {alertname: LowtideDeadlineAtRisk, eval_time: 11m}
      - alertname: LowtideDeadlineAtRisk
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: late}
            exp_annotations:
              summary: 40 jobs have not ended, and their deadline is near or has passed.
              runbook: docs/runbook.md#lowtidedeadlineatrisk

  - name: a runnable job grows old
    interval: 1m
    input_series:
      - {series: 'lowtide_runnable_age_seconds{provider="p",instance="a"}', values: 0+60x70}
      - {series: 'lowtide_runnable_age_seconds{provider="p",instance="b"}', values: 0+60x70}
      - {series: 'lowtide_runnable_age_seconds{provider="slow"}', values: 3500x70}
    alert_rule_test:
      - {alertname: LowtideBacklogTooOld, eval_time: 65m}
      - alertname: LowtideBacklogTooOld
        eval_time: 66m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: A job of p has been free to run for over an hour.
              runbook: docs/runbook.md#lowtidebacklogtooold

  - name: a backlog grows, beside one big batch and a trickle that two exporters report
    interval: 1m
    input_series:
      - {series: 'lowtide_backlog_jobs{provider="p",reason="rate"}', values: 0x20 10+10x40}
      - {series: 'lowtide_backlog_jobs{provider="batch",reason="behind"}', values: 0x20 9000-1x40}
      - {series: 'lowtide_backlog_jobs{provider="few",reason="rate",instance="a"}', values: 5+0.05x60}
      - {series: 'lowtide_backlog_jobs{provider="few",reason="rate",instance="b"}', values: 5+0.05x60}
    alert_rule_test:
      - {alertname: LowtideBacklogGrowing, eval_time: 50m}
      - alertname: LowtideBacklogGrowing
        eval_time: 51m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: Jobs for p arrive faster than they start.
              runbook: docs/runbook.md#lowtidebackloggrowing

  - name: work without a worker, beside a worker that restarts
    interval: 1m
    input_series:
      - {series: 'lowtide_backlog_jobs{provider="p",reason="no_worker"}', values: 1x10}
      - {series: 'lowtide_backlog_jobs{provider="q",reason="no_worker"}', values: 9 9 0x8}
    alert_rule_test:
      - {alertname: LowtideNoWorker, eval_time: 4m}
      - alertname: LowtideNoWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, provider: p}
            exp_annotations:
              summary: Jobs for p could run, but no worker serves them.
              runbook: docs/runbook.md#lowtidenoworker

  - name: pauses are forgotten, beside one that has an end
    interval: 1m
    input_series:
      - {series: 'lowtide_paused{scope="global"}', values: 1x60 0}
      - {series: 'lowtide_paused{scope="tenant",name="acme"}', values: 1x60 0}
      - {series: 'lowtide_paused{scope="provider",name="p"}', values: 1x61}
      - {series: 'lowtide_pause_end_timestamp_seconds{scope="provider",name="p"}', values: 7200x61}
    alert_rule_test:
      - {alertname: LowtidePausedTooLong, eval_time: 59m}
      - alertname: LowtidePausedTooLong
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, scope: global}
            exp_annotations:
              summary: The global pause has lasted an hour and has no end.
              runbook: docs/runbook.md#lowtidepausedtoolong
          - exp_labels: {severity: warning, scope: tenant, name: acme}
            exp_annotations:
              summary: The tenant pause of acme has lasted an hour and has no end.
              runbook: docs/runbook.md#lowtidepausedtoolong
      - {alertname: LowtidePausedTooLong, eval_time: 61m}

  - name: a backlog builds behind a pause, beside a few paused jobs
    interval: 1m
    input_series:
      - {series: 'lowtide_backlog_jobs{provider="p",reason="paused"}', values: 0+1x30}
      - {series: 'lowtide_backlog_jobs{provider="q",reason="paused"}', values: 9x30}
    alert_rule_test:
      - {alertname: LowtideBacklogBehindPause, eval_time: 24m}
      - alertname: LowtideBacklogBehindPause
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: 25 jobs for p wait behind a pause.
              runbook: docs/runbook.md#lowtidebacklogbehindpause

  - name: the policy is lost, applied again, and then lacks a provider
    interval: 1m
    input_series:
      - {series: lowtide_policy_ok, values: 1 0 0 0 1x10}
      - {series: 'lowtide_backlog_jobs{provider="p",reason="no_policy"}', values: 0x7 3x5}
    alert_rule_test:
      - {alertname: LowtideFailingClosed, eval_time: 2m}
      - alertname: LowtideFailingClosed
        eval_time: 3m
        exp_alerts: &closed
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Jobs cannot start, because the policy is missing, damaged or lacks them.
              runbook: docs/runbook.md#lowtidefailingclosed
      - {alertname: LowtideFailingClosed, eval_time: 7m}
      - {alertname: LowtideFailingClosed, eval_time: 10m, exp_alerts: *closed}

  - name: a budget is nearly spent, beside a roomy one and one of zero
    interval: 1m
    input_series:
      - {series: 'lowtide_spent{scope="provider",name="p",period="daily"}', values: 17x10}
      - {series: 'lowtide_reserved{scope="provider",name="p",period="daily"}', values: 1x10}
      - {series: 'lowtide_budget{scope="provider",name="p",period="daily"}', values: 20x10}
      - {series: 'lowtide_spent{scope="provider",name="p",period="monthly"}', values: 17x10}
      - {series: 'lowtide_reserved{scope="provider",name="p",period="monthly"}', values: 1x10}
      - {series: 'lowtide_budget{scope="provider",name="p",period="monthly"}', values: 300x10}
      - {series: 'lowtide_spent{scope="tenant",name="off",period="daily"}', values: 1x10}
      - {series: 'lowtide_reserved{scope="tenant",name="off",period="daily"}', values: 0x10}
      - {series: 'lowtide_budget{scope="tenant",name="off",period="daily"}', values: 0x10}
    alert_rule_test:
      - {alertname: LowtideBudgetNearlySpent, eval_time: 4m}
      - alertname: LowtideBudgetNearlySpent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, scope: provider, name: p, period: daily}
            exp_annotations:
              summary: 90% of the daily budget of provider p is used.
              runbook: docs/runbook.md#lowtidebudgetnearlyspent

  - name: a new fleet spends fast, beside a provider that costs little
    interval: 1m
    input_series:
      - {series: 'lowtide_cost_total{provider="p",instance="a"}', values: 100x70 102+2x19 140x70}
      - {series: 'lowtide_cost_total{provider="p",instance="b"}', values: 100x70 102+2x19 140x70}
      - {series: 'lowtide_cost_total{provider="q",instance="a"}', values: 100+0.05x160}
      - {series: 'lowtide_refunded_total{provider="p",instance="a"}', values: 0x160}
      - {series: 'lowtide_refunded_total{provider="p",instance="b"}', values: 0x160}
      - {series: 'lowtide_refunded_total{provider="q",instance="a"}', values: 0x160}
    alert_rule_test:
      - {alertname: LowtideSpendingFast, eval_time: 77m}
      - alertname: LowtideSpendingFast
        eval_time: 78m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: p cost 16.00 in the last hour, far more than is usual.
              runbook: docs/runbook.md#lowtidespendingfast
      - {alertname: LowtideSpendingFast, eval_time: 155m}

  - name: an estimate that is taken back is no spending
    interval: 1m
    input_series:
      - {series: 'lowtide_cost_total{provider="p"}', values: 0x70 13x30}
      - {series: 'lowtide_refunded_total{provider="p"}', values: 0x72 12.48x28}
    alert_rule_test:
      - {alertname: LowtideSpendingFast, eval_time: 80m}

  - name: a burst like yesterday's is usual, and one of four times its size is not
    interval: 1m
    input_series:
      - {series: 'lowtide_cost_total{provider="p"}', values: 100x70 101+1x19 120x1500 124+4x19 200x20}
      - {series: 'lowtide_cost_total{provider="q"}', values: 100x70 101+1x19 120x1500 122+2x19 160x20}
      - {series: 'lowtide_refunded_total{provider="p"}', values: 0x1640}
      - {series: 'lowtide_refunded_total{provider="q"}', values: 0x1640}
    alert_rule_test:
      - alertname: LowtideSpendingFast
        eval_time: 1625m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: p cost 80.00 in the last hour, far more than is usual.
              runbook: docs/runbook.md#lowtidespendingfast

  - name: a hold for a person comes back after its hour, and is then mended
    interval: 1m
    input_series:
      - {series: 'lowtide_hold_needs_person{scope="provider", name="p"}', values: 0 0 1 1 0 1 0x10}
    alert_rule_test:
      - {alertname: LowtideHoldNeedsPerson, eval_time: 1m}
      - alertname: LowtideHoldNeedsPerson
        eval_time: 2m
        exp_alerts: &held_for_person
          - exp_labels: {severity: critical, scope: provider, name: p}
            exp_annotations:
              summary: provider p turns jobs away until someone mends its key or credit.
              runbook: docs/runbook.md#lowtideholdneedsperson
      - {alertname: LowtideHoldNeedsPerson, eval_time: 4m, exp_alerts: *held_for_person}
      - {alertname: LowtideHoldNeedsPerson, eval_time: 11m}

  - name: a provider stays down between tries, beside one that is soon back
    interval: 1m
    input_series:
      - {series: 'lowtide_outage{scope="provider", name="p"}', values: 1x5 0 1x10}
      - {series: 'lowtide_outage{scope="provider", name="q"}', values: 1x5 0x11}
    alert_rule_test:
      - {alertname: LowtideProviderDown, eval_time: 14m}
      - alertname: LowtideProviderDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, scope: provider, name: p}
            exp_annotations:
              summary: Provider p has been down for 15 minutes. Its jobs wait.
              runbook: docs/runbook.md#lowtideproviderdown

  - name: a breaker stays open, beside one that closes by itself
    interval: 1m
    input_series:
      - {series: 'lowtide_breaker_open{provider="p"}', values: 1x10}
      - {series: 'lowtide_breaker_open{provider="q"}', values: 1x3 0x6}
    alert_rule_test:
      - {alertname: LowtideBreakerOpen, eval_time: 9m}
      - alertname: LowtideBreakerOpen
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, provider: p}
            exp_annotations:
              summary: Too many jobs of p failed, and its breaker has not closed again.
              runbook: docs/runbook.md#lowtidebreakeropen

  - name: unknown jobs are settled by their worker, and later ones are not
    interval: 1m
    input_series:
      - {series: lowtide_unknown_jobs, values: 4 4 4 0 0 2x10}
    alert_rule_test:
      - {alertname: LowtideUnknownJobs, eval_time: 9m}
      - alertname: LowtideUnknownJobs
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Jobs that may or may not have run wait for a decision: 2."
              runbook: docs/runbook.md#lowtideunknownjobs

  - name: a source goes stale, beside one that is read only hourly
    interval: 1m
    input_series:
      - {series: 'lowtide_source_last_success_timestamp_seconds{source="todo"}', values: 0+60x5 300x20}
      - {series: 'lowtide_source_interval_seconds{source="todo"}', values: 60x25}
      - {series: 'lowtide_source_last_success_timestamp_seconds{source="hourly"}', values: 0x25}
      - {series: 'lowtide_source_interval_seconds{source="hourly"}', values: 3600x25}
    alert_rule_test:
      - {alertname: LowtideSourceStale, eval_time: 18m}
      - alertname: LowtideSourceStale
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, source: todo}
            exp_annotations:
              summary: Source todo is not being read.
              runbook: docs/runbook.md#lowtidesourcestale

  - name: receipts are stuck, beside a channel that is only busy
    interval: 1m
    input_series:
      - {series: 'lowtide_undelivered_age_seconds{channel="source:todo"}', values: 0+60x25}
      - {series: 'lowtide_undelivered_age_seconds{channel="outbox:todo"}', values: 120x25}
    alert_rule_test:
      - {alertname: LowtideReceiptsStuck, eval_time: 20m}
      - alertname: LowtideReceiptsStuck
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, channel: "source:todo"}
            exp_annotations:
              summary: Receipts for source:todo are not being delivered.
              runbook: docs/runbook.md#lowtidereceiptsstuck

  - name: one exporter loses Redis, and then both
    interval: 1m
    input_series:
      - {series: 'lowtide_redis_up{instance="a"}', values: 0x10}
      - {series: 'lowtide_redis_up{instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: LowtideRedisDown, eval_time: 6m}
      - alertname: LowtideRedisDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No exporter can read Redis.
              runbook: docs/runbook.md#lowtideredisdown

  - name: one exporter is down, then both, and then neither is a target
    interval: 1m
    input_series:
      - {series: 'up{job="lowtide",instance="a"}', values: 0x15 stale}
      - {series: 'up{job="lowtide",instance="b"}', values: 1x9 0x5 stale}
    alert_rule_test:
      - {alertname: LowtideExporterDown, eval_time: 14m}
      - alertname: LowtideExporterDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: lowtide}
            exp_annotations: &blind
              summary: No `lowtide serve` answers, so every other alert is blind.
              runbook: docs/runbook.md#lowtideexporterdown
      - alertname: LowtideExporterDown
        eval_time: 21m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *blind}]
