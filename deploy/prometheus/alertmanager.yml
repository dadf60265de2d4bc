route:
  receiver: operators
  group_by: [alertname, job]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h

# Nobody is told until you add a way, such as:
#   webhook_configs: [{url: "https://chat.example.com/hook"}]
receivers:
  - name: operators

# Tell the cause, and not its symptoms too.
inhibit_rules:
  - source_matchers: [alertname = LowtideNoWorker]
    target_matchers: ['alertname =~ "LowtideBacklog(TooOld|Growing)"']
    equal: [job, provider]
