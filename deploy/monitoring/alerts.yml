# Prometheus alert rules. Every node reports every queue, so those rules take one node's figure.
groups:
  - name: leveret
    rules:
      - alert: LeveretNodeDown
        expr: up{job=~"leveret.*"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: LeveretGroupsWithoutLeader
        expr: min by (job) (leveret_groups_without_leader) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} groups have no leader, so their queues confirm nothing."
      - alert: LeveretQueueUnavailable
        expr: min by (job, vhost, queue) (leveret_queue_unavailable) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node can reach the queue {{ $labels.queue }} in {{ $labels.vhost }}."
      - alert: LeveretQuorumAtRisk
        expr: max by (job) (leveret_groups_at_risk) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One more failure would stop {{ $value }} groups. Restart no other node."
      - alert: LeveretPartitioned
        expr: leveret_partitioned == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is cut off from the majority."
      - alert: LeveretPeerUnreachable
        expr: leveret_peer_reachable == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no link to {{ $labels.peer }}."
      - alert: LeveretPublishersBlocked
        expr: leveret_alarm == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is low on {{ $labels.resource }}, and blocks publishers."
      - alert: LeveretNodeFault
        expr: leveret_fault_alarm == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has raised the alarm {{ $labels.fault }}."
      - alert: LeveretDiskFillingUp
        expr: >-
          predict_linear(leveret_disk_free_bytes[1h], 4 * 3600) < leveret_disk_free_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this rate {{ $labels.instance }} blocks publishers within four hours."
      - alert: LeveretMemoryHigh
        expr: leveret_memory_used_bytes / leveret_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is close to its memory limit."
      - alert: LeveretMemoryShareFull
        expr: leveret_memory_share_used_bytes / leveret_memory_share_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} wait for its memory share {{ $labels.share }}."
      - alert: LeveretEventLoopHeldUp
        expr: >-
          sum by (job, instance) (increase(leveret_event_loop_lag_seconds_count[5m]))
          - sum by (job, instance) (increase(leveret_event_loop_lag_seconds_bucket{le="0.25"}[5m]))
          > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The event loop of {{ $labels.instance }} often stops for over 250 ms."
      - alert: LeveretSlowConfirms
        expr: histogram_quantile(0.99, rate(leveret_confirm_latency_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One confirm in a hundred takes over a second on {{ $labels.instance }}."
      - alert: LeveretSlowDisk
        expr: histogram_quantile(0.99, rate(leveret_fsync_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One sync in a hundred takes over 250 ms on {{ $labels.instance }}."
      - alert: LeveretReplicaLagging
        expr: max by (job, vhost, queue, replica) (leveret_queue_replica_lag_entries) > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} is {{ $value }} entries behind in {{ $labels.queue }}."
      - alert: LeveretQueueNotConsumed
        expr: >-
          max by (job, vhost, queue) (leveret_queue_messages_ready{type!="stream"}) > 10000
          and max by (job, vhost, queue) (rate(leveret_queue_messages_delivered_total[5m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages wait in {{ $labels.queue }}, and none is delivered."
      - alert: LeveretStreamConsumerLagging
        expr: >-
          max by (job, vhost, queue, consumer) (leveret_stream_consumer_lag_messages) > 1000000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} is {{ $value }} messages behind in {{ $labels.queue }}."
      - alert: LeveretCertificateExpiring
        expr: leveret_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The TLS certificate of {{ $labels.instance }} runs out within two weeks."
