//! Placing records at offsets, and pulling the parts of a backup.

use std::time::Duration;

use super::cluster::no_leader;
use super::{Client, ClientError, Result, partition_name};
use crate::model::{NodeId, PartitionName};
use crate::partition::BackupPart;
use crate::protocol::{
    BackupMetadata, BackupMetadataRequest, BackupPullRequest, MAX_PLACEMENTS, PlaceRequest, Placed,
    Placement,
};

/// A pull gives way to producers, and may have to read far to fill its part.
const SLOWEST_PULL: Duration = Duration::from_secs(600);

impl Client {
    /// One placement for each partition at most. Gives what became of each, in order.
    pub fn place(&mut self, placements: &[Placement]) -> Result<Vec<Placed>> {
        let names = Vec::from_iter(
            placements
                .iter()
                .map(|it| partition_name(&it.topic, it.partition)),
        );
        let places = std::collections::BTreeMap::from_iter(names.iter().zip(0..));
        let mut placed = vec![None; placements.len()];
        self.retry(|client| {
            let left = Vec::from_iter(names.iter().filter(|name| placed[places[name]].is_none()));
            let mut outcome = Ok(());
            for (node, led) in client.by_leader(left.iter().copied())? {
                for some in led.chunks(MAX_PLACEMENTS) {
                    let placements = some.iter().map(|name| placements[places[name]].clone());
                    let request = PlaceRequest {
                        placements: placements.collect(),
                    };
                    for (name, answer) in some.iter().zip(client.call_node(node, &request)?.0) {
                        match answer.into_result() {
                            Ok(answer) => placed[places[name]] = Some(answer),
                            Err(error) if error.is_retriable() => outcome = Err(error),
                            Err(error) => return Err(error),
                        }
                    }
                }
            }
            outcome?;
            let all = placed.iter().zip(&names);
            all.map(|(it, name)| it.ok_or_else(|| no_leader(&name.topic)))
                .collect()
        })
    }

    pub fn backup_metadata(&mut self) -> Result<BackupMetadata> {
        self.ask_whittle(&BackupMetadataRequest)
    }

    /// `leader` remembers who answered last. `None` if the topic has been deleted.
    pub fn pull_backup(
        &mut self,
        name: &PartitionName,
        leader: &mut Option<NodeId>,
        request: &BackupPullRequest,
    ) -> Result<Option<BackupPart>> {
        self.retry(|client| {
            let node = match leader.take() {
                Some(node) => node,
                None => match client.topic(&name.topic) {
                    Ok(topic) if topic.id == request.partition.topic.0 => {
                        let partition = topic.partitions.get(name.index as usize);
                        partition
                            .and_then(|it| it.leader)
                            .ok_or_else(|| no_leader(&name.topic))?
                    }
                    Err(error @ ClientError::Unreachable { .. }) => return Err(error),
                    Err(error)
                        if error.code()
                            != Some(crate::model::ErrorCode::UnknownTopicOrPartition) =>
                    {
                        return Err(error);
                    }
                    _ => return Ok(None),
                },
            };
            let part = client.with_node(node, |connection| {
                connection.send(request)?;
                connection.await_response::<BackupPullRequest>(SLOWEST_PULL)
            });
            let part = part?.into_result()?;
            *leader = Some(node);
            Ok(Some(part))
        })
    }
}
