# `docker compose up` serves OpenAI's API at 127.0.0.1:8000. See docs/compose.md.
name: epd

x-environment: &environment
  EPD_MODEL: ${EPD_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
  EPD_REDIS: redis://redis:6379
  EPD_HOST: 0.0.0.0
  EPD_METRICS_PORT: 9400
  # These are passed on if they are set. Any other EPD_* variable goes in .env.
  HF_TOKEN:
  EPD_REDIS_PASSWORD:
  EPD_REVISION:
  EPD_SERVED_MODEL_NAME:
  EPD_MAX_MODEL_LEN:
  EPD_LOG_FORMAT:
  OTEL_EXPORTER_OTLP_ENDPOINT:

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  start_period: 2h # for the model's download; the first success ends it

x-service: &service
  image: epd:cpu
  pull_policy: never # the gateway builds it for all
  env_file:
    - path: .env
      required: false
  volumes:
    - models:/var/cache/epd
    - token:/run/epd # the first service to start makes the cluster's token here
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: ${STOP_GRACE_PERIOD:-30s} # longer than --drain-timeout-s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *service
  environment: &worker-environment
    <<: *environment
    EPD_PORT: 50061
    EPD_CORES_LOCK_FILE: /run/epd/cores # so that streams make way for another container's picture
    EPD_LORA_MODULES: # NAME=PATH, or a JSON list of them
    EPD_KV_HOST_CACHE_BYTES:
    EPD_KV_CACHE_DIR: # /var/cache/epd/kv is on a volume that all workers share
    EPD_KV_CACHE_DIR_BYTES:
  healthcheck:
    <<: *healthcheck
    test: [CMD, python, -m, epd_cli.probe, "127.0.0.1:50061"]

services:
  gateway:
    <<: *service
    build:
      context: .
      dockerfile: docker/Dockerfile
    command: [gateway]
    environment:
      <<: *environment
      EPD_PORT: 8000
      EPD_GRPC_PORT: 50051
      EPD_API_KEY:
      EPD_API_SERVER_COUNT:
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${EPD_PORT:-8000}:8000
      - ${PUBLISH_HOST:-127.0.0.1}:${EPD_GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, epd_cli.probe, --gateway, "127.0.0.1:8000"]

  # The topology gives each worker its command and its number of replicas.
  encoder:
    <<: *worker
    extends:
      file: docker/topologies.yaml
      service: encoder in ${EPD_TOPOLOGY:-e/p/d}

  prefill:
    <<: *worker
    extends:
      file: docker/topologies.yaml
      service: prefill in ${EPD_TOPOLOGY:-e/p/d}
    environment:
      <<: *worker-environment
      EPD_TENSOR_PARALLEL_SIZE: ${EPD_PREFILL_TENSOR_PARALLEL_SIZE:-${EPD_TENSOR_PARALLEL_SIZE:-1}}

  decode:
    <<: *worker
    extends:
      file: docker/topologies.yaml
      service: decode in ${EPD_TOPOLOGY:-e/p/d}
    environment:
      <<: *worker-environment
      EPD_TENSOR_PARALLEL_SIZE: ${EPD_DECODE_TENSOR_PARALLEL_SIZE:-${EPD_TENSOR_PARALLEL_SIZE:-1}}

  # Holds only hints, which the workers announce again, so nothing is saved.
  redis:
    image: redis:8-alpine
    command: [redis-server, --save, "", --protected-mode, "no", --maxmemory, 256mb,
              --maxmemory-policy, allkeys-lru, --requirepass, "${EPD_REDIS_PASSWORD:-}"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 15
    restart: unless-stopped

  # `docker compose --profile monitoring up` adds these two: a dashboard at 127.0.0.1:3000.
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and there is no administrator.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/epd.json
    volumes:
      - ./deploy/monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/epd.yaml:ro
      - ./deploy/monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/epd.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/epd.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    restart: unless-stopped

volumes:
  models:
  token:
  metrics:
