# For compose.yaml's `monitoring` profile. A service's name resolves to all of its replicas.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: epd
    dns_sd_configs:
      - names: [gateway, encoder, prefill, decode]
        type: A
        port: 9400
        refresh_interval: 10s
