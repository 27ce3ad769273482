# Example Prometheus rules for loadbay's metrics, which docs/monitoring.md lists. Set the thresholds for your models.
groups:
  - name: loadbay
    rules:
      - alert: LoadbayNotReady
        expr: loadbay_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A required model of {{ $labels.archive }} cannot answer."

      # TorchServe keeps a gauge's last value, so the others say nothing once every worker is gone.
      - alert: LoadbayNoWorker
        expr: time() - loadbay_heartbeat_timestamp_seconds > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.archive }} is running, or it was unregistered."

      - alert: LoadbayModelFailed
        expr: loadbay_model_state{state="failed"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} failed to load. `loadbay status` gives the cause and the fix."

      # The second half catches a kind's first failure, for which increase() has no earlier sample.
      - alert: LoadbayOutOfMemory
        expr: |
          increase(loadbay_load_failures_total{kind=~"host_memory|device_memory"}[15m]) > 0
          or (loadbay_load_failures_total{kind=~"host_memory|device_memory"}
              unless loadbay_load_failures_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "A load of {{ $labels.model }} failed for want of {{ $labels.kind }}."

      - alert: LoadbayThrashing
        expr: sum without (model) (rate(loadbay_evictions_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Lazy models of {{ $labels.archive }} keep evicting each other. Raise memory_budget."

      - alert: LoadbayServerErrors
        expr: |
          sum without (status) (rate(loadbay_requests_total{status=~"5.."}[5m]))
          / sum without (status) (rate(loadbay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.model }} fail."

      - alert: LoadbayMemberWithdrawn
        expr: loadbay_member_withdrawn == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} failed too often, and gets no more of {{ $labels.model }}'s traffic."

      - alert: LoadbaySlow
        expr: histogram_quantile(0.95, rate(loadbay_request_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the answers of {{ $labels.model }} take more than a second."

      - alert: LoadbayLongQueue
        expr: rate(loadbay_queue_seconds_sum[5m]) / rate(loadbay_queue_seconds_count[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over half a second for {{ $labels.model }}. Add a replica, or set max_queue."
