# Prometheus alerts for whittle, scraped as the job "whittle". The thresholds suit NVMe.
groups:
  - name: whittle
    rules:
      - alert: WhittleDown
        expr: up{job="whittle"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The broker does not answer."
          description: "Read its log: a broker that cannot start says why in one line."

      - alert: WhittlePartitionsDamaged
        expr: sum by (instance) (whittle_partitions_damaged) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions hold damaged data."
          description: "The log names the files. Check the disk. A replica copies itself again; if this lasts, stop the broker and run `whittle inspect`."

      - alert: WhittlePartitionsOffline
        expr: sum by (instance) (whittle_partitions_offline) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions are closed, and refuse every request."
          description: "The log has the error. Mend the cause, then restart the broker."

      - alert: WhittlePartitionsLeaderless
        expr: whittle_partitions_leaderless > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no leader that this node can reach."
          description: "A majority of their replicas is down or cut off. Bring nodes back with their disks, or else hold an unclean election."

      - alert: WhittlePartitionsUnderReplicated
        expr: whittle_partitions_under_replicated > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions that this node leads have a replica out of sync."
          description: "`whittle topic describe` shows which. Stop no other node until it is back."

      - alert: WhittleNodesDown
        expr: whittle_nodes_down > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "This node cannot reach {{ $value }} others."
          description: "Its log names them. Start them, mend the network, or retire them."

      - alert: WhittleDiskUnwell
        expr: max by (instance) (whittle_disk_unwell) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk hangs, fails or is nearly full, so other nodes lead this one's partitions."
          description: "The log says which. The node takes its leads back once the disk is well."

      - alert: WhittleDiskFull
        expr: min by (instance) (whittle_disk_free_bytes - whittle_disk_reserve_bytes) <= 0
        labels: {severity: critical}
        annotations:
          summary: "The disk is down to its reserve, so produces are refused."
          description: "Delete records or topics, or add space. Writes resume by themselves."

      - alert: WhittleDiskFillingUp
        expr: min by (instance) (predict_linear(whittle_disk_free_bytes[1h], 6 * 3600) - whittle_disk_reserve_bytes) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk is full within six hours."
          description: "Shorten retention, or add space."

      - alert: WhittleDiskSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(whittle_disk_write_latency_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Durable writes take {{ $value | humanizeDuration }} at p99."
          description: "The disk is saturated or failing. Compare with `whittle check --disk`."

      - alert: WhittleProduceSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(whittle_produce_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Produce takes {{ $value | humanizeDuration }} at p99."
          description: "Look at the disk's latency and at each shard's load."

      - alert: WhittleRequestErrors
        expr: sum by (instance, api, error) (rate(whittle_request_errors_total{error!~"MemberIdRequired|RebalanceInProgress|ConcurrentTransactions"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.api }} keeps failing with {{ $labels.error }}."
          description: "The log names the client of a refused batch, and the cause."

      - alert: WhittleShardSaturated
        expr: rate(whittle_shard_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} is busy {{ $value | humanizePercentage }} of the time."
          description: "If it is the only one, spread its hottest topic over more partitions. Otherwise add cores."

      - alert: WhittleShardStalls
        expr: histogram_quantile(0.99, rate(whittle_shard_stall_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} stalls for {{ $value | humanizeDuration }} at p99."
          description: "Look for another process on its core, a CPU quota, or swapping."

      - alert: WhittleMemoryHigh
        expr: process_resident_memory_bytes / whittle_memory_limit_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The process is at {{ $value | humanizePercentage }} of its memory bound."
          description: "Raise `memory`, or lower the number of partitions or connections."

      - alert: WhittleCleanerFallingBehind
        expr: |
          sum by (instance) (whittle_cleaner_backlog_bytes) > 10 * 2^30
          and sum by (instance) (whittle_cleaner_backlog_bytes) > 0.6 * sum by (instance) (whittle_log_size_bytes)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize1024 }}B of ended records wait for the sweep, which is most of the disk in use."
          description: "Compare the cleaner's speed with what producers write."

      - alert: WhittleEndedRecordsLinger
        expr: max by (instance) (whittle_oldest_ended_record_age_seconds) > 30 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A record that ended {{ $value | humanizeDuration }} ago is still on disk."
          description: "Set `max.compaction.lag.ms` on topics that have a deadline for erasure, and set this rule to yours."

      - alert: WhittleConsumerLagGrowing
        expr: |
          sum by (group, topic) (whittle_consumer_lag_records) > 10000
          and sum by (group, topic) (deriv(whittle_consumer_lag_records[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is {{ $value }} records behind on {{ $labels.topic }}, and falling back."
          description: "Its consumers are down or too slow."

      - alert: WhittleLoginsRefused
        expr: rate(whittle_authentications_total{outcome="refused"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Logins keep being refused."
          description: "The audit lines `login_refused` and `tls_refused` have the addresses."

      - alert: WhittleCertificateExpiring
        expr: whittle_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The broker's certificate expires within two weeks."
          description: "Replace it and restart the broker."
