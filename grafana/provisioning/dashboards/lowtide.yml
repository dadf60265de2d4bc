apiVersion: 1
providers:
  - name: lowtide
    type: file
    options:
      path: /etc/grafana/dashboards
