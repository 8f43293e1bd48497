//! `whittle topic`: manages topics over Kafka's protocol, with any config names.

mod describe;
mod risk;

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, Subcommand, value_parser};
use serde_json::json;

use super::client::{Client, ConfigChange, NewTopic, printable};
use super::cluster::set_replication_factor;
use super::connect::{Connect, parse_config};
use super::lists::items;
use super::output::{Outcome, confirm};
use crate::model::ErrorCode;

#[derive(Args)]
pub struct Topic {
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
    /// Create a topic
    Create(Create),
    /// Change a topic's configs, add partitions, or change its replication factor
    Alter(Alter),
    /// Show a topic's configs, and each partition's shard, offsets and records
    Describe { name: String },
    /// List the topics
    List {
        /// Include the broker's own topics
        #[arg(long)]
        internal: bool,
    },
    /// Delete a topic and all of its records
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct Create {
    name: String,
    /// How many partitions [default: the broker's]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many nodes hold each partition [default: the broker's]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A config, such as whittle.keep=first; repeat it for more
    #[arg(long = "config", short, value_name = "NAME=VALUE", value_parser = parse_config)]
    configs: Vec<(String, String)>,
    /// Succeed, and change nothing, if the topic exists
    #[arg(long)]
    if_not_exists: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
struct Alter {
    name: String,
    /// A config to set; repeat it for more. All change at once
    #[arg(long = "config", short, group = "change", value_name = "NAME=VALUE", value_parser = parse_config)]
    configs: Vec<(String, String)>,
    /// A config to put back to its default
    #[arg(long = "delete-config", group = "change", value_name = "NAME")]
    deleted: Vec<String>,
    /// The new number of partitions, which can only grow
    #[arg(long, short, group = "change", value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// The new number of replicas of each partition. The command waits until they are in sync
    #[arg(long, short, group = "change", value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// Change nothing, and say how many records the change would end now
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before a change that can end existing records, or move keys away from theirs
    #[arg(long, short)]
    yes: bool,
}

impl Topic {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::Create(create) => create.run(client)?,
            Action::Alter(alter) => alter.run(client)?,
            Action::Describe { name } => describe::describe(client, &name)?,
            Action::List { internal } => list(client, internal)?,
            Action::Delete { name, yes } => delete(client, &name, yes)?,
        };
        outcome.print(self.json)
    }
}

impl Create {
    fn run(self, client: &mut Client) -> Result<Outcome> {
        let name = &self.name;
        refuse_repeats(self.configs.iter().map(|(name, _)| name))?;
        let created = match client.create_topic(&NewTopic {
            name,
            partitions: self.partitions,
            replication_factor: self.replication_factor,
            configs: &self.configs,
        }) {
            Err(e) if self.if_not_exists && e.code() == Some(ErrorCode::TopicAlreadyExists) => {
                false
            }
            other => other.map(|()| true)?,
        };
        Ok(Outcome {
            text: match created {
                true => format!("Created {name:?}.\n"),
                false => format!("{name:?} exists, and was left as it is.\n"),
            },
            json: json!({ "name": name, "created": created }),
        })
    }
}

impl Alter {
    fn run(self, client: &mut Client) -> Result<Outcome> {
        let name = &self.name;
        let set = self
            .configs
            .into_iter()
            .map(|(name, value)| (name, Some(value)));
        let deleted = self
            .deleted
            .iter()
            .flat_map(|names| items(names))
            .map(|name| (name.to_owned(), None));
        let changes: Vec<ConfigChange> = set.chain(deleted).collect();
        ensure!(
            !changes.is_empty() || self.partitions.is_some() || self.replication_factor.is_some(),
            "--delete-config needs a name"
        );
        refuse_repeats(changes.iter().map(|(name, _)| name))?;
        let current = client.topic(name)?.partitions.len();
        let growth = self.partitions.filter(|count| *count as usize != current);
        let apply = |client: &mut Client, validate_only| -> Result<()> {
            if !changes.is_empty() {
                client.alter_configs(name, &changes, validate_only)?;
            }
            if let Some(count) = growth {
                client.grow_topic(name, count, validate_only)?;
            }
            Ok(())
        };
        // Nobody should be asked about a change that will be refused, nor get half of one.
        apply(client, true)?;
        let replicate = |client: &mut Client, validate_only| match self.replication_factor {
            Some(count) => set_replication_factor(client, name, count as usize, validate_only),
            None => Ok(false),
        };
        let drops_replicas = replicate(client, true)?;
        if self.dry_run {
            let report = client.dry_run(name, &changes)?;
            let text = format!("{}Nothing was changed.\n", risk::describe(&report));
            return Ok(Outcome {
                text,
                json: serde_json::to_value(report)?,
            });
        }
        let configs = client.configs(name)?;
        let risks = risk::assess(&configs, &changes);
        let moves_keys = growth.is_some() && risk::groups_records(&configs, &changes);
        if moves_keys {
            writeln!(
                io::stderr(),
                "More partitions move keys of {name:?} away from their history, for good:\n  \
                 its rule or compaction will not see a moved key's earlier records, nor will a marker"
            )?;
        }
        if !risks.is_empty() {
            let list: String = risks
                .iter()
                .map(|r| format!("  {}\n", printable(r)))
                .collect();
            write!(
                io::stderr(),
                "This can end records that {name:?} holds now, for good:\n{list}"
            )?;
            // Another broker has no figures, and the question stands without them.
            if !self.yes
                && let Ok(report) = client.dry_run(name, &changes)
            {
                write!(io::stderr(), "{}", risk::describe(&report))?;
            }
        }
        if drops_replicas {
            writeln!(
                io::stderr(),
                "With fewer replicas, {name:?} outlives fewer failures."
            )?;
        }
        // A script may add partitions without --yes.
        if !risks.is_empty() || drops_replicas || (moves_keys && io::stdin().is_terminal()) {
            confirm("Go on?", self.yes)?;
        }
        apply(client, false)?;
        replicate(client, false)?;
        let mut text = format!("Altered {name:?}.\n");
        if growth.is_some() {
            text += "Keys may now go to other partitions. Rules and markers act within one partition.\n";
        }
        Ok(Outcome {
            text,
            json: json!({ "name": name, "altered": true, "warnings": risks }),
        })
    }
}

fn list(client: &mut Client, internal: bool) -> Result<Outcome> {
    let mut topics = client.topics()?;
    topics.retain(|topic| internal || !topic.internal);
    let json = topics.iter().map(|topic| {
        json!({
            "name": topic.name,
            "internal": topic.internal,
            "partitions": topic.partitions.len(),
            "replication_factor": topic.partitions.first().map(|p| p.replicas.len()),
        })
    });
    Ok(Outcome {
        text: topics.iter().map(|t| printable(&t.name) + "\n").collect(),
        json: json.collect(),
    })
}

fn delete(client: &mut Client, name: &str, yes: bool) -> Result<Outcome> {
    client.topic(name)?;
    confirm(&format!("Delete {name:?} and all of its records?"), yes)?;
    client.delete_topic(name)?;
    Ok(Outcome {
        text: format!("Deleted {name:?}.\n"),
        json: json!({ "name": name, "deleted": true }),
    })
}

fn refuse_repeats<'a>(names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for name in names {
        ensure!(seen.insert(name), "the config {name:?} is given twice");
    }
    Ok(())
}
