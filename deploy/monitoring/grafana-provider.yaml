apiVersion: 1
providers:
  - name: epd
    type: file
    options:
      path: /etc/grafana/dashboards
