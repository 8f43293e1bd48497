# The broker "sick" has every fault and "well" has none. Each alert must fire for the one alone.
rule_files: [../../tuning/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="sick",job="whittle"}', values: 0x130}
      - {series: 'up{instance="well",job="whittle"}', values: 1x130}
      - {series: 'whittle_partitions_damaged{instance="sick",shard="0"}', values: 1x130}
      - {series: 'whittle_partitions_damaged{instance="well",shard="0"}', values: 0x130}
      - {series: 'whittle_partitions_offline{instance="sick",shard="0"}', values: 1x130}
      - {series: 'whittle_partitions_offline{instance="well",shard="0"}', values: 0x130}
      - {series: 'whittle_disk_unwell{instance="sick",shard="0"}', values: 1x130}
      - {series: 'whittle_disk_unwell{instance="well",shard="0"}', values: 0x130}
      - {series: 'whittle_partitions_leaderless{instance="sick"}', values: 1x130}
      - {series: 'whittle_partitions_leaderless{instance="well"}', values: 0x130}
      - {series: 'whittle_partitions_under_replicated{instance="sick"}', values: 1x130}
      - {series: 'whittle_partitions_under_replicated{instance="well"}', values: 0x130}
      - {series: 'whittle_nodes_down{instance="sick"}', values: 1x130}
      - {series: 'whittle_nodes_down{instance="well"}', values: 0x130}
      - {series: 'whittle_disk_free_bytes{instance="sick",shard="0"}', values: 1300-10x130}
      - {series: 'whittle_disk_free_bytes{instance="well",shard="0"}', values: 9000x130}
      - {series: 'whittle_disk_reserve_bytes{instance="sick",shard="0"}', values: 200x130}
      - {series: 'whittle_disk_reserve_bytes{instance="well",shard="0"}', values: 200x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="sick",le="0.01"}', values: 0x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="well",le="0.01"}', values: 0+60x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="sick",le="1"}', values: 0+60x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="well",le="1"}', values: 0+60x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="sick",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_disk_write_latency_seconds_bucket{instance="well",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="sick",le="0.01"}', values: 0x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="well",le="0.01"}', values: 0+60x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="sick",le="1"}', values: 0+60x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="well",le="1"}', values: 0+60x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="sick",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_produce_latency_seconds_bucket{instance="well",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="sick",le="0.01"}', values: 0x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="well",le="0.01"}', values: 0+60x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="sick",le="1"}', values: 0+60x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="well",le="1"}', values: 0+60x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="sick",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_shard_stall_seconds_bucket{instance="well",le="+Inf"}', values: 0+60x130}
      - {series: 'whittle_request_errors_total{instance="sick",api="Produce",error="InvalidRecord"}', values: 0+600x130}
      - {series: 'whittle_request_errors_total{instance="well",api="Produce",error="InvalidRecord"}', values: 5x130}
      - {series: 'whittle_request_errors_total{instance="well",api="JoinGroup",error="MemberIdRequired"}', values: 0+600x130}
      - {series: 'whittle_shard_busy_seconds_total{instance="sick",shard="0"}', values: 0+59x130}
      - {series: 'whittle_shard_busy_seconds_total{instance="well",shard="0"}', values: 0+30x130}
      - {series: 'process_resident_memory_bytes{instance="sick"}', values: 99x130}
      - {series: 'process_resident_memory_bytes{instance="well"}', values: 80x130}
      - {series: 'whittle_memory_limit_bytes{instance="sick"}', values: 100x130}
      - {series: 'whittle_memory_limit_bytes{instance="well"}', values: 100x130}
      - {series: 'whittle_cleaner_backlog_bytes{instance="sick",shard="0"}', values: 8e10x130}
      - {series: 'whittle_cleaner_backlog_bytes{instance="well",shard="0"}', values: 4e10x130}
      - {series: 'whittle_log_size_bytes{instance="sick",shard="0"}', values: 1e11x130}
      - {series: 'whittle_log_size_bytes{instance="well",shard="0"}', values: 1e11x130}
      - {series: 'whittle_oldest_ended_record_age_seconds{instance="sick",shard="0"}', values: 3e6x130}
      - {series: 'whittle_oldest_ended_record_age_seconds{instance="well",shard="0"}', values: 60x130}
      - {series: 'whittle_consumer_lag_records{instance="sick",group="sick",topic="t"}', values: 20000+100x130}
      - {series: 'whittle_consumer_lag_records{instance="well",group="well",topic="t"}', values: 90000-100x130}
      - {series: 'whittle_authentications_total{instance="sick",outcome="refused"}', values: 0+600x130}
      - {series: 'whittle_authentications_total{instance="well",outcome="refused"}', values: 3x130}
      - {series: 'whittle_tls_certificate_expiry_timestamp_seconds{instance="sick"}', values: 86400x130}
      - {series: 'whittle_tls_certificate_expiry_timestamp_seconds{instance="well"}', values: 9e6x130}
    promql_expr_test:
      - expr: ALERTS{instance!="sick",group!="sick"}
        eval_time: 2h
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="WhittleDown"}', value: 1}
          - {labels: '{alertname="WhittlePartitionsDamaged"}', value: 1}
          - {labels: '{alertname="WhittlePartitionsOffline"}', value: 1}
          - {labels: '{alertname="WhittleDiskUnwell"}', value: 1}
          - {labels: '{alertname="WhittleDiskFull"}', value: 1}
          - {labels: '{alertname="WhittleDiskFillingUp"}', value: 1}
          - {labels: '{alertname="WhittleDiskSlow"}', value: 1}
          - {labels: '{alertname="WhittleProduceSlow"}', value: 1}
          - {labels: '{alertname="WhittleRequestErrors"}', value: 1}
          - {labels: '{alertname="WhittleShardSaturated"}', value: 1}
          - {labels: '{alertname="WhittleShardStalls"}', value: 1}
          - {labels: '{alertname="WhittleMemoryHigh"}', value: 1}
          - {labels: '{alertname="WhittleCleanerFallingBehind"}', value: 1}
          - {labels: '{alertname="WhittleEndedRecordsLinger"}', value: 1}
          - {labels: '{alertname="WhittleConsumerLagGrowing"}', value: 1}
          - {labels: '{alertname="WhittleLoginsRefused"}', value: 1}
          - {labels: '{alertname="WhittleCertificateExpiring"}', value: 1}
          - {labels: '{alertname="WhittlePartitionsLeaderless"}', value: 1}
          - {labels: '{alertname="WhittlePartitionsUnderReplicated"}', value: 1}
          - {labels: '{alertname="WhittleNodesDown"}', value: 1}
