# The hosts are the services of ../compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lowtide
    authorization:  # Without a token, the tenants' budgets are left out.
      credentials_file: /tmp/metrics_token  # as ../compose.yml writes it
    static_configs:
      - targets: ["web:8433"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
