//! A cluster's nodes and what they hold, and the partitions that are in trouble.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::model::NodeId;
use crate::tools::client::{Client, printable};
use crate::tools::output::{Outcome, cell, comma_list, note, table};
use crate::tools::units::format_size;

/// The text names no more partitions. JSON has them all.
const MAX_LISTED: usize = 20;

#[derive(Default, Serialize)]
struct NodeRow {
    id: NodeId,
    address: Option<String>,
    rack: Option<String>,
    up: bool,
    leaders: usize,
    replicas: usize,
    out_of_sync: usize,
    size_bytes: Option<u64>,
    free_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Trouble {
    topic: String,
    partition: i32,
    leader: Option<NodeId>,
    replicas: Vec<NodeId>,
    in_sync_replicas: Vec<NodeId>,
}

pub fn status(client: &mut Client) -> Result<Outcome> {
    let mut nodes = BTreeMap::new();
    for node in client.nodes()? {
        let up = client.is_up(node.id);
        let disk = up.then(|| client.disk(node.id)).and_then(|disk| {
            disk.inspect_err(|error| note(format_args!("note: {error}")))
                .ok()
        });
        let row = NodeRow {
            id: node.id,
            address: Some(node.address),
            rack: node.rack,
            up,
            size_bytes: disk.as_ref().map(|it| it.sizes.values().sum()),
            free_bytes: disk.and_then(|it| it.free_bytes),
            ..NodeRow::default()
        };
        nodes.insert(node.id, row);
    }
    let (mut count, mut troubles) = (0, Vec::new());
    for topic in client.topics()? {
        for (partition, it) in (0..).zip(topic.partitions) {
            count += 1;
            for &id in &it.replicas {
                let row = nodes.entry(id).or_insert(NodeRow {
                    id,
                    ..NodeRow::default()
                });
                row.replicas += 1;
                row.leaders += usize::from(it.leader == Some(id));
                row.out_of_sync += usize::from(!it.in_sync.contains(&id));
            }
            if it.leader.is_none() || it.in_sync.len() < it.replicas.len() {
                troubles.push(Trouble {
                    topic: topic.name.clone(),
                    partition,
                    leader: it.leader,
                    replicas: it.replicas,
                    in_sync_replicas: it.in_sync,
                });
            }
        }
    }
    troubles.sort_by_key(|it| it.leader.is_some());
    let moving = client.moving().map(|it| it.len()).ok();
    let leaderless = troubles.iter().filter(|it| it.leader.is_none()).count();
    let behind = troubles.len() - leaderless;

    let mut text = format!("cluster {}\n\n", printable(&cell(client.cluster_id())));
    text += &table(
        [
            "node",
            "address",
            "rack",
            "state",
            "leaders",
            "replicas",
            "out of sync",
            "size",
            "free",
        ],
        nodes.values().map(|it| {
            [
                it.id.to_string(),
                cell(it.address.as_ref()),
                cell(it.rack.as_ref()),
                if it.up { "up" } else { "down" }.into(),
                it.leaders.to_string(),
                it.replicas.to_string(),
                it.out_of_sync.to_string(),
                cell(it.size_bytes.map(format_size)),
                cell(it.free_bytes.map(format_size)),
            ]
        }),
    );
    text += &format!(
        "\n{count} partitions: {leaderless} without a leader, {behind} with a replica out of sync, {} moving\n",
        cell(moving)
    );
    if !troubles.is_empty() {
        let rows = troubles.iter().take(MAX_LISTED).map(|it| {
            let (replicas, in_sync) = (comma_list(&it.replicas), comma_list(&it.in_sync_replicas));
            [
                it.topic.clone(),
                it.partition.to_string(),
                cell(it.leader),
                replicas,
                in_sync,
            ]
        });
        text += &format!(
            "\n{}",
            table(
                ["topic", "partition", "leader", "replicas", "in sync"],
                rows
            )
        );
    }
    if troubles.len() > MAX_LISTED {
        text += &format!(
            "and {} more, which --json lists\n",
            troubles.len() - MAX_LISTED
        );
    }
    let json = json!({
        "cluster_id": client.cluster_id(),
        "nodes": Vec::from_iter(nodes.values()),
        "partitions": count,
        "without_leader": leaderless,
        "out_of_sync": behind,
        "moving": moving,
        "troubled_partitions": troubles,
    });
    Ok(Outcome { text, json })
}
