//! Reads a cluster's layout, and takes the cluster to another.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::plan::{Layout, Placed};
use crate::model::{NodeId, PartitionName};
use crate::tools::client::{Client, partition_name};
use crate::tools::output::{Outcome, Progress, comma_list, table};

const POLL: Duration = Duration::from_millis(250);
const MOVES_PER_REQUEST: usize = 500;

/// A change of layout.
pub struct Moves {
    before: Layout,
    pub after: Layout,
}

impl Moves {
    /// None so far. A partition that is on the move counts as where it is going.
    pub fn new(client: &mut Client) -> Result<Self> {
        let mut nodes = client.nodes()?;
        nodes.retain(|node| client.is_up(node.id));
        let (mut moving, mut partitions) = (client.moving()?, BTreeMap::new());
        for topic in client.topics()? {
            for (index, it) in (0..).zip(topic.partitions) {
                let name = partition_name(&topic.name, index);
                let (replicas, in_sync) = (moving.remove(&name).unwrap_or(it.replicas), it.in_sync);
                partitions.insert(name, Placed { replicas, in_sync });
            }
        }
        let before = Layout {
            nodes: nodes.into_iter().map(|it| (it.id, it.rack)).collect(),
            partitions,
        };
        let after = before.clone();
        Ok(Self { before, after })
    }

    /// Each partition that changes, with its replicas before and after.
    pub fn changes(&self) -> impl Iterator<Item = (&PartitionName, &[NodeId], &[NodeId])> + Clone {
        let both = self
            .before
            .partitions
            .iter()
            .zip(self.after.partitions.values());
        let both =
            both.map(|((name, before), after)| (name, &before.replicas[..], &after.replicas[..]));
        both.filter(|(_, before, after)| before != after)
    }

    pub fn describe(&self) -> Outcome {
        let rows = self.changes().map(|(name, from, to)| {
            [
                name.topic.to_string(),
                name.index.to_string(),
                comma_list(from),
                comma_list(to),
            ]
        });
        let json = self.changes().map(|(name, from, to)| json!({ "topic": name.topic, "partition": name.index, "from": from, "to": to }));
        Outcome {
            text: match self.changes().next() {
                Some(_) => table(["topic", "partition", "replicas", "new replicas"], rows),
                None => "No replica has to move.\n".into(),
            },
            json: json!({ "moves": Vec::from_iter(json) }),
        }
    }

    /// Returns once no partition that `is_awaited` is on the move. The moves go on if the command is ended.
    pub fn make(
        &self,
        client: &mut Client,
        is_awaited: impl Fn(&PartitionName) -> bool,
    ) -> Result<()> {
        let changes = Vec::from_iter(self.changes().map(|(name, _, to)| (name, to)));
        for some in changes.chunks(MOVES_PER_REQUEST) {
            client.reassign(some.iter().copied())?;
        }
        let (mut progress, mut total) = (Progress::start(), changes.len());
        loop {
            let left = Vec::from_iter(client.moving()?.into_keys().filter(&is_awaited));
            let Some(first) = left.first() else {
                return Ok(());
            };
            total = total.max(left.len());
            progress.show(|| {
                format!(
                    "moved {} of {total} partitions; waiting for {first}",
                    total - left.len()
                )
            });
            std::thread::sleep(POLL);
        }
    }
}

/// Holds preferred elections until `is_wrong` accepts each partition's leader and replicas.
/// It fails once none has been won for as long as the client's timeout.
pub fn elect(
    client: &mut Client,
    is_wrong: impl Fn(&PartitionName, Option<NodeId>, &[NodeId]) -> bool,
) -> Result<()> {
    let (mut progress, mut fewest, mut since) = (Progress::start(), usize::MAX, Instant::now());
    loop {
        let mut left = Vec::new();
        for topic in client.topics()? {
            let named = (0..)
                .map(|index| partition_name(&topic.name, index))
                .zip(&topic.partitions);
            left.extend(
                named
                    .filter(|(name, it)| is_wrong(name, it.leader, &it.replicas))
                    .map(|it| it.0),
            );
        }
        let Some(first) = left.first() else {
            return Ok(());
        };
        if left.len() < fewest {
            (fewest, since) = (left.len(), Instant::now());
        }
        ensure!(
            since.elapsed() < client.timeout(),
            "{first} and {} more did not get the planned leader, which may be behind or unwell; \
             see `whittle cluster status`",
            left.len() - 1
        );
        progress.show(|| format!("{} partitions wait for their new leader", left.len()));
        client.elect(false, Some(&left))?;
        std::thread::sleep(POLL);
    }
}
