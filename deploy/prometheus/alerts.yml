# Every exporter of a fleet reports the same numbers, so each rule starts with
# `max without (instance)`. To watch several fleets, give each its own `job` label.
#
# A job is runnable if it waits only for room: no_worker, host, concurrency, tokens, rate or behind.
# No backlog rule counts the jobs that wait for the cheap hours, their start time or a new budget.
groups:
  - name: lowtide-backlog
    rules:
      - record: provider:lowtide_runnable_jobs:sum
        expr: |
          sum without (reason) (max without (instance) (
            lowtide_backlog_jobs{reason=~"no_worker|host|concurrency|tokens|rate|behind"}
          ))

      - alert: LowtideBacklogTooOld
        expr: max without (instance) (lowtide_runnable_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.provider }} has been free to run for over an hour."
          runbook: docs/runbook.md#lowtidebacklogtooold

      # The end of a peak or a pause, or one big batch, is a single step up. That looks like
      # growth for 15 minutes only, so it never lasts the 30.
      - alert: LowtideBacklogGrowing
        expr: |
          provider:lowtide_runnable_jobs:sum > provider:lowtide_runnable_jobs:sum offset 15m
          and provider:lowtide_runnable_jobs:sum >= 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Jobs for {{ $labels.provider }} arrive faster than they start."
          runbook: docs/runbook.md#lowtidebackloggrowing

      - alert: LowtideDeadlineAtRisk
        expr: max without (instance) (lowtide_at_risk_jobs) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs have not ended, and their deadline is near or has passed."
          runbook: docs/runbook.md#lowtidedeadlineatrisk

      - alert: LowtideNoWorker
        expr: max without (instance, reason) (lowtide_backlog_jobs{reason=~"no_worker|host"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Jobs for {{ $labels.provider }} could run, but no worker serves them."
          runbook: docs/runbook.md#lowtidenoworker

  - name: lowtide-policy
    rules:
      # Whoever gave a pause an end has not forgotten it.
      - alert: LowtidePausedTooLong
        expr: |
          max without (instance) (lowtide_paused) == 1
          unless max without (instance) (lowtide_pause_end_timestamp_seconds)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.scope }} pause{{ with $labels.name }} of {{ . }}{{ end }} has lasted an hour and has no end."
          runbook: docs/runbook.md#lowtidepausedtoolong

      - alert: LowtideBacklogBehindPause
        expr: max without (instance, reason) (lowtide_backlog_jobs{reason="paused"}) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs for {{ $labels.provider }} wait behind a pause."
          runbook: docs/runbook.md#lowtidebacklogbehindpause

      # With a sound policy, the jobs of a provider or handler that it lacks are still shut out.
      - alert: LowtideFailingClosed
        expr: |
          min without (instance) (lowtide_policy_ok) == 0
          or max without (instance, provider, reason) (lowtide_backlog_jobs{reason="no_policy"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Jobs cannot start, because the policy is missing, damaged or lacks them."
          runbook: docs/runbook.md#lowtidefailingclosed

      - alert: LowtideBudgetNearlySpent
        expr: max without (instance) ((lowtide_spent + lowtide_reserved) / (lowtide_budget > 0)) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.period }} budget of {{ $labels.scope }} {{ $labels.name }} is used."
          runbook: docs/runbook.md#lowtidebudgetnearlyspent

      - record: provider:lowtide_cost:increase1h
        expr: |
          max without (instance) (
            increase(lowtide_cost_total[1h]) - increase(lowtide_refunded_total[1h])
          )

      # It needs no budget. A fleet spends in bursts, when the cheap hours begin, so the measure is
      # its dearest hour. The last day is left out, or a runaway would soon count as usual.
      - alert: LowtideSpendingFast
        expr: |
          provider:lowtide_cost:increase1h > 5
          unless provider:lowtide_cost:increase1h
            <= 3 * max_over_time(provider:lowtide_cost:increase1h[7d] offset 1d)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.provider }} cost {{ $value | printf "%.2f" }} in the last hour, far more than is usual.'
          runbook: docs/runbook.md#lowtidespendingfast

      # Such a hold ends each hour and returns with the next job, which must not fire anew.
      - alert: LowtideHoldNeedsPerson
        expr: max without (instance) (max_over_time(lowtide_hold_needs_person[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.scope }} {{ $labels.name }} turns jobs away until someone mends its key or credit."
          runbook: docs/runbook.md#lowtideholdneedsperson

      # The hold ends now and then, for a few jobs to try.
      - alert: LowtideProviderDown
        expr: max without (instance) (max_over_time(lowtide_outage[3m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Provider {{ $labels.name }} has been down for 15 minutes. Its jobs wait."
          runbook: docs/runbook.md#lowtideproviderdown

      - alert: LowtideBreakerOpen
        expr: max without (instance) (lowtide_breaker_open) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Too many jobs of {{ $labels.provider }} failed, and its breaker has not closed again."
          runbook: docs/runbook.md#lowtidebreakeropen

  - name: lowtide-outcomes
    rules:
      # A worker that only lost Redis settles its own jobs once it is back.
      - alert: LowtideUnknownJobs
        expr: max without (instance) (lowtide_unknown_jobs) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs that may or may not have run wait for a decision: {{ $value }}."
          runbook: docs/runbook.md#lowtideunknownjobs

      - alert: LowtideSourceStale
        expr: |
          time() - max without (instance) (lowtide_source_last_success_timestamp_seconds)
          > 3 * max without (instance) (lowtide_source_interval_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} is not being read."
          runbook: docs/runbook.md#lowtidesourcestale

      - alert: LowtideReceiptsStuck
        expr: max without (instance) (lowtide_undelivered_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Receipts for {{ $labels.channel }} are not being delivered."
          runbook: docs/runbook.md#lowtidereceiptsstuck

  - name: lowtide-availability
    rules:
      - alert: LowtideRedisDown
        expr: max without (instance) (lowtide_redis_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No exporter can read Redis."
          runbook: docs/runbook.md#lowtideredisdown

      - alert: LowtideExporterDown
        expr: max without (instance) (up{job=~"lowtide.*"}) == 0 or absent(up{job=~"lowtide.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No `lowtide serve` answers, so every other alert is blind."
          runbook: docs/runbook.md#lowtideexporterdown
