# For `promtool test rules`: each rule fires for a sick archive, and none for a healthy one.
rule_files: [../../../configs/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'loadbay_ready{archive="sick"}', values: 0x40}
      - {series: 'loadbay_ready{archive="well"}', values: 1x40}
      - {series: 'loadbay_heartbeat_timestamp_seconds{archive="sick"}', values: 0x40}
      - {series: 'loadbay_heartbeat_timestamp_seconds{archive="well"}', values: 0+60x40}
      - {series: 'loadbay_model_state{archive="sick", state="failed"}', values: 1x40}
      - {series: 'loadbay_model_state{archive="well", state="failed"}', values: 0x40}
      - {series: 'loadbay_load_failures_total{archive="sick", kind="host_memory"}', values: _x35 1x5}
      - {series: 'loadbay_load_failures_total{archive="well", kind="host_memory"}', values: 1x40}
      - {series: 'loadbay_member_withdrawn{archive="sick"}', values: 1x40}
      - {series: 'loadbay_member_withdrawn{archive="well"}', values: 0x40}
      - {series: 'loadbay_evictions_total{archive="sick"}', values: 0+60x40}
      - {series: 'loadbay_evictions_total{archive="well"}', values: 0+1x40}
      - {series: 'loadbay_requests_total{archive="sick", status="200"}', values: 0+90x40}
      - {series: 'loadbay_requests_total{archive="sick", status="503"}', values: 0+10x40}
      - {series: 'loadbay_requests_total{archive="well", status="400"}', values: 0+99x40}
      - {series: 'loadbay_requests_total{archive="well", status="500"}', values: 0+1x40}
      - {series: 'loadbay_request_seconds_bucket{archive="sick", le="1.0"}', values: 0+80x40}
      - {series: 'loadbay_request_seconds_bucket{archive="sick", le="2.5"}', values: 0+100x40}
      - {series: 'loadbay_request_seconds_bucket{archive="sick", le="+Inf"}', values: 0+100x40}
      - {series: 'loadbay_request_seconds_bucket{archive="well", le="1.0"}', values: 0+99x40}
      - {series: 'loadbay_request_seconds_bucket{archive="well", le="+Inf"}', values: 0+100x40}
      - {series: 'loadbay_queue_seconds_sum{archive="sick"}', values: 0+6x40}
      - {series: 'loadbay_queue_seconds_count{archive="sick"}', values: 0+10x40}
      # Long waits in the past, and many short ones now
      - {series: 'loadbay_queue_seconds_sum{archive="well"}', values: 90000+400x40}
      - {series: 'loadbay_queue_seconds_count{archive="well"}', values: 0+1000x40}
      - {series: 'loadbay_queue_seconds_sum{archive="idle"}', values: 50x40}
      - {series: 'loadbay_queue_seconds_count{archive="idle"}', values: 10x40}
    promql_expr_test:
      - expr: count by (archive) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{archive="sick"}', value: 9}]
