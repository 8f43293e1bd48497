//! One shard's partitions, as `/metrics` shows them.

use super::Partitions;
use crate::replication::Fitness;
use crate::runtime::Report;

impl Partitions {
    /// `shard` is the value of the label that each sample gets.
    pub fn report(&self, shard: &str, report: &mut Report) {
        let (shared, store) = (&self.shared, &self.shared.store);
        let labels = [("shard", shard)];
        let (mut size, mut backlog, mut key_index, mut damaged, mut offline) = (0, 0, 0, 0, 0);
        let (slots, mut ended_age_ms) = (self.slots.borrow(), 0);
        for slot in slots.values() {
            let failure = slot.failure();
            offline += u64::from(failure.is_some() && !self.is_closed.get());
            damaged += u64::from(
                slot.partition().is_some_and(|p| p.core().is_damaged())
                    || slot.recopy.is_under_way()
                    || failure.is_some_and(|error| error.is_damage()),
            );
            let Some(partition) = slot.partition() else {
                continue;
            };
            let now_ms = partition.core().clock().now_ms;
            key_index += partition.keys().size_on_disk();
            for load in partition.reader().segment_loads() {
                size += load.summary.size_bytes;
                backlog += load.dead_bytes;
                let since_ms = load.summary.dirty_since_ms.unwrap_or(now_ms);
                ended_age_ms = ended_age_ms.max(now_ms.saturating_sub(since_ms));
            }
        }

        let mut gauge = |name, help, value: u64| report.gauge(name, help, &labels, value as f64);
        gauge(
            "whittle_partitions",
            "Partitions on this shard.",
            slots.len() as u64,
        );
        gauge(
            "whittle_partitions_damaged",
            "Partitions in which damaged data was found.",
            damaged,
        );
        gauge(
            "whittle_partitions_offline",
            "Partitions that are closed, and refuse every request.",
            offline,
        );
        gauge(
            "whittle_producers",
            "Producer ids remembered, counted once for each partition.",
            shared.producers.get() as u64,
        );
        gauge("whittle_log_size_bytes", "Bytes in segments.", size);
        gauge(
            "whittle_cleaner_backlog_bytes",
            "Estimated bytes of ended records that wait for the sweep.",
            backlog,
        );
        gauge(
            "whittle_oldest_ended_record_age_seconds",
            "How long ago the oldest record that is still on disk ended.",
            ended_age_ms as u64 / 1000,
        );
        gauge(
            "whittle_cache_bytes",
            "Memory in the cache of segments.",
            store.cached_bytes() as u64,
        );
        gauge(
            "whittle_io_pool_bytes",
            "Memory in the pool for direct I/O, which holds most of the cache.",
            store.pooled_bytes() as u64,
        );
        gauge(
            "whittle_key_memory_bytes",
            "Memory in key indexes and the compaction map.",
            shared.key_memory.used_bytes() as u64,
        );
        gauge(
            "whittle_key_index_size_bytes",
            "Bytes of key indexes on disk.",
            key_index,
        );
        gauge(
            "whittle_disk_free_bytes",
            "Free space on the data directory's file system.",
            store.free_bytes(),
        );
        gauge(
            "whittle_disk_unwell",
            "1 while the shard hands its leads over because the disk hangs, fails or is nearly full.",
            u64::from(self.disk_watch.fitness() != Fitness::Fit),
        );
        gauge(
            "whittle_replication_memory_bytes",
            "Memory for catch-ups, reads for lagging followers, and entries that wait for the disk.",
            (self.host.get()).map_or(0, |host| host.backlogs.used_bytes() as u64),
        );
        gauge(
            "whittle_disk_reserve_bytes",
            "Free space below which produces are refused.",
            shared.min_free_bytes,
        );

        let mut counter = |name, help, value: &crate::runtime::Counter| {
            report.counter(name, help, &labels, value.get() as f64)
        };
        counter(
            "whittle_condition_conflicts_total",
            "Batches that were refused because a condition failed.",
            &shared.conflicts,
        );
        counter(
            "whittle_cleaner_reclaimed_bytes_total",
            "Bytes that sweeps have freed.",
            &shared.reclaimed_bytes,
        );
        counter(
            "whittle_cleaner_read_bytes_total",
            "Bytes that sweeps and compaction have gone through.",
            &shared.cleaner_read_bytes,
        );
        counter(
            "whittle_cleaner_written_bytes_total",
            "Bytes that sweeps have written.",
            &shared.cleaner_written_bytes,
        );
        counter(
            "whittle_key_index_disk_lookups_total",
            "Lookups of a key that had to read the disk.",
            &shared.key_memory.disk_lookups,
        );
        counter(
            "whittle_storage_errors_total",
            "Reads and writes that failed or met damage.",
            &shared.storage_errors,
        );
        counter(
            "whittle_disk_written_bytes_total",
            "Bytes written to segments, padding included.",
            &store.stats.written_bytes,
        );
        counter(
            "whittle_segments_reused_total",
            "Segments that were written over the file of a freed one.",
            &store.stats.reused_segments,
        );
        counter(
            "whittle_journaled_writes_total",
            "Small writes that shared a write to the journal.",
            &store.stats.journaled_writes,
        );
        counter(
            "whittle_disk_read_bytes_total",
            "Bytes read from segments.",
            &store.stats.read_bytes,
        );

        let help = "Time that a durable write of a log takes.";
        report.histogram(
            "whittle_disk_write_latency_seconds",
            help,
            &labels,
            &store.stats.write_latency,
        );
        let help = "Time that a read of a segment takes.";
        report.histogram(
            "whittle_disk_read_latency_seconds",
            help,
            &labels,
            &store.stats.read_latency,
        );
        for (cause, count) in shared.ended.borrow().by_label() {
            let (labels, help) = (
                [("shard", shard), ("cause", cause)],
                "Records ended, by cause.",
            );
            report.counter("whittle_records_ended_total", help, &labels, count as f64);
        }
    }
}
