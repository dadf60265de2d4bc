# ./make-env && docker compose up --detach --build --scale worker=3
# Every published port is on loopback, and Redis has none.

x-redis-url: &redis-url
  LOWTIDE_REDIS_URL: redis://worker:${REDIS_WORKER_PASSWORD:?run ./make-env}@redis:6379/0

x-tokens: &tokens
  OPERATOR_TOKEN: ${OPERATOR_TOKEN:?run ./make-env}
  METRICS_TOKEN: ${METRICS_TOKEN:?run ./make-env}

x-lowtide: &lowtide
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      LOWTIDE_UID: ${LOWTIDE_UID:-1000}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  environment: *redis-url
  volumes: ["./project:/project:ro"]
  depends_on:
    redis: {condition: service_healthy}

services:
  redis:
    image: redis:7.4
    user: redis
    restart: unless-stopped
    command:
      - sh
      - -c
      - >-
        sh /config/users.sh >/tmp/users.acl &&
        exec redis-server /config/redis.conf --aclfile /tmp/users.acl --bind 0.0.0.0
    environment:
      REDIS_ADMIN_PASSWORD: ${REDIS_ADMIN_PASSWORD:?run ./make-env}
      REDIS_WORKER_PASSWORD: ${REDIS_WORKER_PASSWORD:?run ./make-env}
      REDIS_METRICS_PASSWORD: ${REDIS_METRICS_PASSWORD:?run ./make-env}
      REDIS_PAUSE_PASSWORD: ${REDIS_PAUSE_PASSWORD:?run ./make-env}
      REDISCLI_AUTH: ${REDIS_PAUSE_PASSWORD:?run ./make-env}
    volumes: ["./redis:/config:ro", "redis:/data"]
    healthcheck:
      test: redis-cli --user pause ping | grep -q PONG
      interval: 5s
      start_period: 2m

  apply:
    <<: *lowtide
    command: [apply]
    restart: "no"
    env_file: jobs.env
    environment:
      <<: [*redis-url, *tokens]

  worker:
    <<: *lowtide
    command: [worker]
    env_file: jobs.env
    # An outcome that Redis could not take waits in this volume, for any worker to deliver.
    volumes: ["./project:/project:ro", "workers:/var/lib/lowtide"]
    stop_grace_period: 720h  # in effect no limit: each job has a timeout of its own

  dispatcher:
    <<: *lowtide
    command: [dispatch]
    hostname: dispatcher  # a file source is bound to its host's name
    env_file: jobs.env
    volumes: ["./project:/project"]

  web:
    <<: *lowtide
    command: [serve, --listen, "0.0.0.0:8433"]
    env_file: jobs.env
    environment:
      <<: [*redis-url, *tokens]
    ports: ["127.0.0.1:8433:8433"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    entrypoint:
      - sh
      - -c
      - >-
        echo "$$METRICS_TOKEN" >/tmp/metrics_token &&
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      METRICS_TOKEN: ${METRICS_TOKEN:?run ./make-env}
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes: ["./prometheus:/etc/alertmanager:ro", "alertmanager:/alertmanager"]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lowtide.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  alertmanager:
  grafana:
  prometheus:
  redis:
  workers:
