//! `whittle mirror`: copies topics from any Kafka broker, and keeps each record's offset.
//!
//! The target's log end is the only bookmark, so it can be killed at any point.

mod copy;
mod groups;
mod topics;
mod verify;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use self::copy::{Copy, Track};
use super::client::{Client, Edge};
use super::connect::{Connect, Source};
use super::interrupt::{catch_interrupts, is_interrupted};
use super::lists::items;
use super::output::{Outcome, Progress, note};
use super::units::format_size;
use crate::model::{Offset, PartitionName};

/// How often `--follow` looks for new topics and partitions, and copies the groups' offsets.
const ROUND: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Mirror {
    /// A topic to copy; repeat it for more [default: all but the broker's own]
    #[arg(long = "topic", short, value_name = "NAME")]
    topics: Vec<String>,
    /// Go on copying, and show the lag. The first Ctrl-C copies the rest and verifies it
    #[arg(long, short)]
    follow: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    connect: Connect,
}

struct Session {
    source: Client,
    target: Client,
    /// Empty for all.
    named: Vec<String>,
    tracks: BTreeMap<PartitionName, Track>,
    left_out: BTreeMap<String, Vec<String>>,
    groups: groups::Groups,
}

impl Mirror {
    pub fn run(self) -> Result<()> {
        let named = Vec::from_iter(
            self.topics
                .iter()
                .flat_map(|it| items(it))
                .map(str::to_owned),
        );
        ensure!(
            named.is_empty() == self.topics.is_empty(),
            "--topic needs a name"
        );
        let (mut source, mut target) = (
            self.source.client(self.connect.timeout())?,
            self.connect.client()?,
        );
        ensure!(
            target.is_whittle()?,
            "the target must be whittle, since Kafka cannot place records at offsets"
        );
        ensure!(
            source.cluster_id() != target.cluster_id(),
            "--from and --bootstrap are the same cluster"
        );
        if source.is_whittle()? {
            note(
                "The source is whittle: the header whittle.ttl does not follow, and a record that ends there after it was copied stays here.",
            );
        }
        let mut session = Session {
            source,
            target,
            named,
            tracks: BTreeMap::new(),
            left_out: BTreeMap::new(),
            groups: Default::default(),
        };
        let mut progress = Progress::start();
        if self.follow {
            catch_interrupts();
            while !is_interrupted() {
                let until = Instant::now() + ROUND;
                session.discover()?;
                session.copy(&mut progress, Some(until))?;
                session
                    .groups
                    .copy(&mut session.source, &mut session.target, &session.tracks)?;
                if session.tracks.is_empty() {
                    std::thread::sleep(ROUND / 5);
                }
            }
            note("Copying the rest. Another Ctrl-C stops at once, and loses nothing.");
        }
        session.discover()?;
        session.fix_ends()?;
        session.copy(&mut progress, None)?;
        session
            .groups
            .copy(&mut session.source, &mut session.target, &session.tracks)?;
        let ended = verify::verify(
            &session.source,
            &mut session.target,
            &session.tracks,
            &mut progress,
        )?;
        drop(progress);
        session.outcome(ended).print(self.json)
    }
}

impl Session {
    /// Creates on the target what is new on the source, and asks how far each partition has come.
    fn discover(&mut self) -> Result<()> {
        for topic in topics::chosen(&mut self.source, &self.named)? {
            let names = (0..topic.partitions.len() as i32)
                .map(|it| super::client::partition_name(&topic.name, it));
            let new = Vec::from_iter(names.filter(|name| !self.tracks.contains_key(name)));
            if new.is_empty() {
                continue;
            }
            let left_out = topics::prepare(&mut self.source, &mut self.target, &topic)?;
            if !left_out.is_empty() {
                note(format_args!(
                    "{:?} is made without these configs: {}",
                    topic.name,
                    left_out.join("; ")
                ));
                self.left_out.insert(topic.name.clone(), left_out);
            }
            let id = topics::source_id(&self.source, &topic);
            self.tracks.extend(copy::resume(&mut self.target, id, new)?);
        }
        Ok(())
    }

    /// From now on each partition is copied up to the last stable offset that it has now.
    fn fix_ends(&mut self) -> Result<()> {
        let mut ends: Option<(&str, Vec<Offset>)> = None;
        for (name, track) in &mut self.tracks {
            if ends.as_ref().is_none_or(|it| *it.0 != *name.topic) {
                ends = Some((
                    &name.topic,
                    self.source.offsets(&name.topic, Edge::LastStable)?,
                ));
            }
            let end = ends
                .as_ref()
                .and_then(|it| it.1.get(name.index as usize).copied())
                .unwrap_or_default();
            ensure!(
                end >= track.end,
                "{name} ends at {end} on the source, and at {} here, so the source has lost records",
                track.end
            );
            (track.source_end, track.stop_at) = (end, Some(end));
        }
        Ok(())
    }

    fn copy(&mut self, progress: &mut Progress, until: Option<Instant>) -> Result<()> {
        let goes_on = || until.is_none_or(|until| Instant::now() < until && !is_interrupted());
        let copy = Copy {
            target: &mut self.target,
            tracks: &mut self.tracks,
        };
        copy.run(self.source.sibling(), goes_on, |tracks| {
            progress.show(|| {
                let lag: i64 = tracks
                    .values()
                    .map(|it| (it.source_end - it.end).max(0))
                    .sum();
                let bytes = tracks.values().map(|it| it.copied_bytes).sum();
                format!("{} copied, lag {lag} offset(s)", format_size(bytes))
            })
        })
    }

    fn outcome(&self, ended_since: u64) -> Outcome {
        let sum = |count: fn(&Track) -> u64| self.tracks.values().map(count).sum::<u64>();
        let (records, bytes, dropped) = (
            sum(|it| it.written.records),
            sum(|it| it.copied_bytes),
            sum(|it| it.dropped_headers),
        );
        let (count, groups) = (self.tracks.len(), self.groups.count());
        let mut text = format!(
            "Copied and verified {records} record(s), {}, in {count} partition(s), and the offsets of {groups} group(s).\n",
            format_size(bytes)
        );
        if dropped > 0 {
            text += &format!("Dropped {dropped} whittle.* header(s), and ran none.\n");
        }
        if ended_since > 0 {
            text += &format!(
                "{ended_since} of the records have ended since, by their topics' configs or on the source.\n"
            );
        }
        let partitions = self.tracks.iter().map(|(name, it)| {
            json!({ "topic": *name.topic, "partition": name.index, "records": it.written.records, "end_offset": it.end.0 })
        });
        let json = json!({
            "records": records, "bytes": bytes, "dropped_headers": dropped, "ended_since": ended_since, "groups": groups,
            "configs_left_out": self.left_out, "partitions": Vec::from_iter(partitions),
        });
        Outcome { text, json }
    }
}
