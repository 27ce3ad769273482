# Values for prometheus-adapter's Helm chart: each pod's mean queue time over two minutes, or 0 if it is idle.
# Prometheus must scrape the pods' port `metrics`, and label the series with `namespace` and `pod`.
rules:
  custom:
    - seriesQuery: loadbay_queue_seconds_sum{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^(.*)_sum$, as: "${1}"}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(loadbay_queue_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(loadbay_queue_seconds_count{<<.LabelMatchers>>}[2m])), 0.001)
