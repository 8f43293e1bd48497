//! `whittle group`: consumer groups, their lag and their offsets.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use serde::Serialize;
use serde_json::json;

use super::client::{Client, Committed, Edge, partition_name, printable};
use super::connect::Connect;
use super::output::{Outcome, cell, comma_list, confirm, confirm_plan, note, table};
use super::position::Position;
use crate::model::{Offset, PartitionName};

#[derive(Args)]
pub struct Group {
    #[command(subcommand)]
    action: Action,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// List the groups
    List,
    /// Show a group's members, offsets and lag
    Describe { name: String },
    /// Set the offsets of a group that has no members
    #[command(alias = "reset-offsets")]
    Reset(Reset),
    /// Delete a group that has no members, and its offsets
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct Reset {
    name: String,
    /// start, end, an offset, -10 for ten offsets before the end, an age such as 2h, or a time
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, value_parser = Position::parse)]
    to: Position,
    /// A topic; repeat it for more [default: the partitions in which the group has offsets]
    #[arg(long = "topic", short, value_name = "NAME", value_delimiter = ',')]
    topics: Vec<String>,
    /// Only this partition of those topics; repeat it for more
    #[arg(long = "partition", short, value_name = "N", value_delimiter = ',', requires = "topics", value_parser = value_parser!(i32).range(0..))]
    partitions: Vec<i32>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(Serialize)]
struct Lag<'a> {
    topic: &'a str,
    partition: i32,
    committed: Option<Offset>,
    high_watermark: Option<Offset>,
    lag: Option<i64>,
    live_lag: Option<u64>,
    member: Option<&'a str>,
}

impl Group {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::List => list(client)?,
            Action::Describe { name } => describe(client, &name)?,
            Action::Reset(reset) => reset.run(client)?,
            Action::Delete { name, yes } => delete(client, &name, yes)?,
        };
        outcome.print(self.json)
    }
}

fn list(client: &mut Client) -> Result<Outcome> {
    let groups = client.groups()?;
    let rows = groups.iter();
    let rows = rows.map(|it| {
        [
            it.name.clone(),
            it.state.clone(),
            it.kind.clone(),
            it.coordinator.to_string(),
        ]
    });
    Ok(Outcome {
        text: table(["group", "state", "type", "coordinator"], rows),
        json: json!(groups),
    })
}

fn describe(client: &mut Client, name: &str) -> Result<Outcome> {
    let group = client.describe_group(name)?;
    let group = group.with_context(|| format!("there is no consumer group {name:?}"))?;
    let committed = client.committed(name)?.into_iter();
    let committed = BTreeMap::from_iter(committed.map(|(name, it)| (name, it.offset)));
    let members = group.members.iter();
    let owners = BTreeMap::from_iter(
        members.flat_map(|it| it.partitions.iter().map(|name| (name, &*it.id))),
    );
    let partitions = BTreeSet::from_iter(committed.keys().chain(owners.keys().copied()));

    // The rest of the picture matters most when a topic is in trouble.
    let mut ends = BTreeMap::new();
    for topic in BTreeSet::from_iter(partitions.iter().map(|it| &*it.topic)) {
        let found = client
            .topic(topic)
            .and_then(|_| client.offsets(topic, Edge::HighWatermark));
        match found {
            Ok(all) => ends.extend(
                (0..)
                    .zip(all)
                    .map(|(index, end)| (partition_name(topic, index), end)),
            ),
            Err(error) => note(format_args!("note: no lag for {topic:?}: {error}")),
        }
    }
    let mut counted = committed.clone();
    counted.retain(|name, _| ends.contains_key(name));
    let live = client.live_records_from(&counted).unwrap_or_else(|error| {
        note(format_args!("note: no lag in live records: {error}"));
        BTreeMap::new()
    });
    let lags = Vec::from_iter(partitions.into_iter().map(|name| {
        let (committed, end) = (committed.get(name).copied(), ends.get(name).copied());
        Lag {
            topic: &name.topic,
            partition: name.index,
            committed,
            high_watermark: end,
            lag: committed.zip(end).map(|(at, end)| (end - at).max(0)),
            live_lag: live.get(name).copied(),
            member: owners.get(name).copied(),
        }
    }));
    let known = || lags.iter().filter(|it| it.committed.is_some());
    let lag: Option<i64> = known().map(|it| it.lag).sum();
    let live_lag: Option<u64> = known().map(|it| it.live_lag).sum();

    let (title, state) = (printable(name), printable(&group.state));
    let mut text = format!(
        "group {title}: {state}, lag {}, live lag {}\n\n",
        cell(lag),
        cell(live_lag)
    );
    text += &table(
        [
            "topic",
            "partition",
            "committed",
            "watermark",
            "lag",
            "live lag",
            "member",
        ],
        lags.iter().map(|it| {
            let (topic, partition) = (it.topic.to_owned(), it.partition.to_string());
            [
                topic,
                partition,
                cell(it.committed),
                cell(it.high_watermark),
                cell(it.lag),
                cell(it.live_lag),
                cell(it.member),
            ]
        }),
    );
    if !group.members.is_empty() {
        let rows = group.members.iter();
        let rows = rows.map(|it| {
            [
                it.id.clone(),
                it.client_id.clone(),
                it.host.clone(),
                it.partitions.len().to_string(),
            ]
        });
        text += &format!(
            "\n{}",
            table(["member", "client", "host", "partitions"], rows)
        );
    }
    let members = group.members.iter().map(|it| {
        let partitions = it.partitions.iter().map(|it| json!({ "topic": it.topic, "partition": it.index }));
        json!({ "id": it.id, "client_id": it.client_id, "host": it.host, "partitions": Vec::from_iter(partitions) })
    });
    let json = json!({
        "name": name,
        "state": group.state,
        "assignor": group.assignor,
        "coordinator": group.coordinator,
        "lag": lag,
        "live_lag": live_lag,
        "members": Vec::from_iter(members),
        "partitions": lags,
    });
    Ok(Outcome { text, json })
}

/// Says whether the group exists.
fn check_idle(client: &mut Client, name: &str) -> Result<bool> {
    let group = client.describe_group(name)?;
    let members = Vec::from_iter(group.iter().flat_map(|it| &it.members));
    let clients = BTreeSet::from_iter(members.iter().map(|it| printable(&it.client_id)));
    ensure!(
        members.is_empty(),
        "the group {name:?} has {} member(s); stop these clients first: {}",
        members.len(),
        comma_list(clients)
    );
    Ok(group.is_some())
}

impl Reset {
    fn run(self, client: &mut Client) -> Result<Outcome> {
        let name = &self.name;
        if !self.dry_run {
            check_idle(client, name)?;
        }
        let old = client.committed(name)?;
        let new = self.plan(client, &old)?;
        let changes = new
            .iter()
            .map(|(name, it)| (name, old.get(name).map(|it| it.offset), it.offset));
        let rows = changes.clone();
        let rows = rows.map(|(name, old, new)| {
            [
                name.topic.to_string(),
                name.index.to_string(),
                cell(old),
                new.to_string(),
            ]
        });
        let plan = table(["topic", "partition", "from", "to"], rows);
        if !self.dry_run {
            confirm_plan(&plan, &format!("Reset the offsets of {name:?}?"), self.yes)?;
            client.commit(name, &new)?;
        }
        let changes = changes.map(|(name, old, new)| json!({ "topic": name.topic, "partition": name.index, "from": old, "to": new }));
        Ok(Outcome {
            text: match (self.dry_run, self.yes) {
                (true, _) => plan,
                (false, true) => format!("{plan}Reset {name:?}.\n"),
                (false, false) => format!("Reset {name:?}.\n"),
            },
            json: json!({ "name": name, "reset": !self.dry_run, "partitions": Vec::from_iter(changes) }),
        })
    }

    fn plan(
        &self,
        client: &mut Client,
        old: &BTreeMap<PartitionName, Committed>,
    ) -> Result<BTreeMap<PartitionName, Committed>> {
        let topics = match self.topics.is_empty() {
            true => BTreeSet::from_iter(old.keys().map(|it| &*it.topic)),
            false => self.topics.iter().map(|it| it.trim()).collect(),
        };
        ensure!(
            !topics.is_empty(),
            "the group {:?} has no offsets; name a topic with --topic",
            self.name
        );
        let mut new = BTreeMap::new();
        for topic in topics {
            let offsets = self.to.resolve(client, topic, Edge::LastStable)?;
            for index in &self.partitions {
                ensure!(
                    (*index as usize) < offsets.len(),
                    "{topic:?} has no partition {index}"
                );
            }
            new.extend(
                (0..)
                    .zip(offsets)
                    .map(|(index, at)| (partition_name(topic, index), Committed::at(at))),
            );
        }
        new.retain(|name, _| match self.topics.is_empty() {
            true => old.contains_key(name),
            false => self.partitions.is_empty() || self.partitions.contains(&name.index),
        });
        Ok(new)
    }
}

fn delete(client: &mut Client, name: &str, yes: bool) -> Result<Outcome> {
    let is_listed =
        |client: &mut Client| anyhow::Ok(client.groups()?.iter().any(|it| it.name == name));
    ensure!(
        check_idle(client, name)? || is_listed(client)?,
        "there is no group {name:?}"
    );
    confirm(&format!("Delete the group {name:?} and its offsets?"), yes)?;
    client.delete_group(name)?;
    Ok(Outcome {
        text: format!("Deleted {name:?}.\n"),
        json: json!({ "name": name, "deleted": true }),
    })
}
