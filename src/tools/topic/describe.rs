//! Gathers a topic's state from the nodes that lead it, and lays it out.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;

use crate::model::NodeId;
use crate::protocol::PartitionReport;
use crate::tools::client::{Client, Edge, TopicLayout, printable};
use crate::tools::output::{Outcome, cell, comma_list};
use crate::tools::units::format_size;

/// The read-only config under which a node without DescribePartitions reports on the partitions that it leads.
const STATUS_CONFIG: &str = "whittle.partitions";

/// What a partition's leader knows. A broker other than whittle tells only the first two offsets.
#[derive(Default, Serialize)]
struct Status {
    partition: i32,
    shard: Option<u64>,
    log_start: Option<i64>,
    high_watermark: Option<i64>,
    log_end: Option<i64>,
    live_records: Option<u64>,
    ended_records: Option<u64>,
    size_bytes: Option<u64>,
    backlog_bytes: Option<u64>,
}

impl From<PartitionReport> for Status {
    fn from(report: PartitionReport) -> Self {
        Self {
            partition: report.partition,
            shard: Some(report.shard),
            log_start: Some(report.log_start),
            high_watermark: Some(report.high_watermark),
            log_end: Some(report.log_end),
            live_records: Some(report.live_records),
            ended_records: Some(report.ended_records),
            size_bytes: Some(report.size_bytes),
            backlog_bytes: Some(report.backlog_bytes),
        }
    }
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    status: Status,
    leader: Option<NodeId>,
    replicas: Vec<NodeId>,
    in_sync_replicas: Vec<NodeId>,
}

pub(super) fn describe(client: &mut Client, name: &str) -> Result<Outcome> {
    let layout = client.topic(name)?;
    let configs = client.configs(name)?.into_iter();
    let configs: BTreeMap<String, String> = configs
        .filter(|(_, entry)| entry.set_on_topic)
        .filter_map(|(name, entry)| Some((name, entry.value?)))
        .filter(|(name, value)| !(name.starts_with("whittle.keep") && value.is_empty()))
        .collect();
    let mut statuses = BTreeMap::new();
    for node in layout.leaders() {
        match ask(client, node, &layout) {
            Ok(found) => statuses.extend(found.into_iter().map(|s| (s.partition, s))),
            // The rest of the picture matters most when a node is in trouble.
            Err(error) => writeln!(io::stderr(), "note: no figures from node {node}: {error:#}")?,
        }
    }
    let rows = (0..).zip(layout.partitions).map(|(partition, placed)| Row {
        status: statuses.remove(&partition).unwrap_or(Status {
            partition,
            ..Status::default()
        }),
        leader: placed.leader,
        replicas: placed.replicas,
        in_sync_replicas: placed.in_sync,
    });
    let rows: Vec<Row> = rows.collect();

    let mut text = format!("topic {}\n", printable(name));
    for (name, value) in &configs {
        text += &format!("  {}={}\n", printable(name), printable(value));
    }
    Ok(Outcome {
        text: text + "\n" + &table(&rows),
        json: json!({ "name": name, "internal": layout.internal, "configs": configs, "partitions": rows }),
    })
}

fn ask(client: &mut Client, node: NodeId, layout: &TopicLayout) -> Result<Vec<Status>> {
    let reports = match client.describe_partitions_on(node, &layout.name)? {
        Some(reports) => reports,
        None => read_status_config(client, node, &layout.name)?,
    };
    let mut statuses = Vec::from_iter(reports.into_iter().map(Status::from));
    if statuses.is_empty() {
        let starts = client.offsets_on(node, layout, Edge::LogStart)?;
        for (partition, end) in client.offsets_on(node, layout, Edge::HighWatermark)? {
            statuses.push(Status {
                partition,
                log_start: starts.get(&partition).map(|start| start.0),
                high_watermark: Some(end.0),
                ..Status::default()
            });
        }
    }
    Ok(statuses)
}

fn read_status_config(
    client: &mut Client,
    node: NodeId,
    topic: &str,
) -> Result<Vec<PartitionReport>> {
    let mut reports = Vec::new();
    // A long report is split over `whittle.partitions.N`, each an array.
    for (name, entry) in client.config_on(node, topic, STATUS_CONFIG)? {
        if let Some(array) = entry.value.filter(|_| name.starts_with(STATUS_CONFIG)) {
            let part: Vec<PartitionReport> =
                serde_json::from_str(&array).context("an unreadable report")?;
            reports.extend(part);
        }
    }
    Ok(reports)
}

fn table(rows: &[Row]) -> String {
    let titles =
        "partition,leader,replicas,in sync,shard,start,watermark,end,live,ended,size,to sweep";
    let mut lines = vec![titles.split(',').map(str::to_owned).collect::<Vec<_>>()];
    lines.extend(rows.iter().map(|row| {
        let status = &row.status;
        vec![
            status.partition.to_string(),
            cell(row.leader),
            comma_list(&row.replicas),
            comma_list(&row.in_sync_replicas),
            cell(status.shard),
            cell(status.log_start),
            cell(status.high_watermark),
            cell(status.log_end),
            cell(status.live_records),
            cell(status.ended_records),
            cell(status.size_bytes.map(format_size)),
            cell(status.backlog_bytes.map(format_size)),
        ]
    }));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max();
    let widths: Vec<usize> = (0..lines[0].len()).filter_map(width).collect();
    let lay_out = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths);
        let cells: Vec<_> = cells
            .map(|(cell, width)| format!("{cell:>width$}"))
            .collect();
        cells.join("  ") + "\n"
    };
    lines.iter().map(lay_out).collect()
}
