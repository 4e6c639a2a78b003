# Values for the prometheus-adapter chart: they turn the gauges that the autoscalers follow into
# Kubernetes pod metrics, epd:queued_units into epd_queued_units and so on.
rules:
  custom:
    - seriesQuery: '{__name__=~"epd:(queued_units|queued_tokens|num_requests_waiting|kv_cache_usage_perc)",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^epd:(.*)$
        as: epd_${1}
      # A queue comes and goes between scrapes.
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
