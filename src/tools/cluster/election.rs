//! `whittle cluster elect`: preferred and unclean elections.

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use serde_json::json;

use crate::model::ErrorCode;
use crate::tools::client::{Client, partition_name};
use crate::tools::output::{Outcome, confirm, note};

#[derive(Args)]
pub struct Elect {
    /// Where a majority is gone for good, elect the best replica that is left. This can lose records
    #[arg(long)]
    unclean: bool,
    /// Only this topic [default: all]
    #[arg(long, short, value_name = "NAME")]
    topic: Option<String>,
    /// Only this partition of it
    #[arg(long, short, value_name = "N", requires = "topic", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Elect {
    pub fn run(self, client: &mut Client) -> Result<Outcome> {
        let mut named = None;
        if let Some(topic) = &self.topic {
            let all = 0..client.topic(topic)?.partitions.len() as i32;
            let indexes = self.partition.map_or(all, |it| it..it.saturating_add(1));
            named = Some(Vec::from_iter(indexes.map(|it| partition_name(topic, it))));
        }
        if self.unclean {
            let question =
                "An unclean election can lose acknowledged records and revive ended ones. Go on?";
            confirm(question, self.yes)?;
        }
        let (mut elected, mut failures) = (Vec::new(), 0);
        for (name, outcome) in client.elect(self.unclean, named.as_deref())? {
            match outcome {
                Ok(()) => elected.push(json!({ "topic": name.topic, "partition": name.index })),
                Err(error) if error.code() == Some(ErrorCode::ElectionNotNeeded) => {}
                Err(error) => {
                    note(format_args!("{name}: {error}"));
                    failures += 1;
                }
            }
        }
        if failures > 0 {
            bail!(
                "{failures} election(s) failed, and {} succeeded",
                elected.len()
            );
        }
        Ok(Outcome {
            text: format!("Elected {} leader(s).\n", elected.len()),
            json: json!({ "elected": elected }),
        })
    }
}
