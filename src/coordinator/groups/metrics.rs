//! Groups and their lag, gathered when metrics are asked for.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Groups;
use super::membership::Membership;
use super::offsets::Offsets;
use crate::cluster::Cluster;
use crate::runtime::{Pacer, Report, Shard};

/// How many partitions the shards are asked about at once.
const LAGS_AT_ONCE: usize = 4096;

pub async fn report(shard: Rc<Shard>) -> Report {
    let cluster = shard.service::<Cluster>();
    let mut report = Report::default();
    let mut pacer = Pacer::new(shard.scheduler());
    for coordinator in shard.service::<Groups>().coordinators() {
        let mut states = BTreeMap::new();
        let (mut series, mut jobs) = (Vec::new(), Vec::new());
        let metadata = cluster.metadata();
        let look = |id: &str, group: &Membership, offsets: &Offsets| {
            *states.entry(group.state()).or_insert(0.0) += 1.0;
            let id = Rc::<str>::from(id);
            for (key, commit) in offsets.committed() {
                // A client commits a negative offset to say that it has none.
                if let Ok(topic) = metadata.topic_by_id(key.topic)
                    && commit.offset.0 >= 0
                {
                    series.push((id.clone(), topic.partition_name(key.index)));
                    jobs.push((topic.key(key.index), commit.offset));
                }
            }
        };
        if coordinator.inspect(look).await.is_err() {
            continue;
        }
        for (state, count) in states {
            let help = "Consumer groups that this node coordinates.";
            report.gauge("whittle_groups", help, &[("state", state)], count);
        }
        let mut lags = Vec::with_capacity(jobs.len());
        for wave in jobs.chunks(LAGS_AT_ONCE) {
            lags.extend(cluster.survivors(wave).await);
            pacer.pace().await;
        }
        for ((group, name), lag) in series.into_iter().zip(lags) {
            let Some(lag) = lag else { continue };
            let index = name.index.to_string();
            report.gauge(
                "whittle_consumer_lag_records",
                "Records that are still in the partition at or after the group's committed offset.",
                &[
                    ("group", &group),
                    ("topic", &name.topic),
                    ("partition", &index),
                ],
                lag as f64,
            );
            pacer.pace().await;
        }
    }
    report
}
