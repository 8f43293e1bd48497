//! Reads a set of partitions, and follows their leaders.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::cluster::{RETRY_PAUSE, no_leader};
use super::{Client, ClientError, Edge, Result, by_topic, check, partition_name};
use crate::model::{ErrorCode, NodeId, Offset, PartitionName};
use crate::record::{self, Batch, BatchError, MAX_INFLATED_BYTES};

/// For one round, over all nodes. A larger batch comes whole.
const ROUND_BYTES: usize = 4 << 20;

pub struct Reader {
    client: Client,
    committed_only: bool,
    /// The next offset to read of each partition.
    positions: BTreeMap<PartitionName, Offset>,
    /// Empty when they must be asked for again.
    routes: BTreeMap<NodeId, Vec<PartitionName>>,
    /// Brokers fill an answer from the request's first partitions, so those take turns.
    round: usize,
    failing_since: Option<Instant>,
}

/// What one round brought of one partition.
pub struct Fetched {
    pub partition: PartitionName,
    /// The offsets that it covers. The first batch may hold earlier records too.
    pub from: Offset,
    pub next: Offset,
    /// Without control records, and if only committed records are read, without aborted ones.
    pub batches: Vec<Batch>,
    pub log_start: Offset,
    /// The high watermark, or if only committed records are read, the last stable offset.
    pub end: Offset,
}

impl Reader {
    pub fn new(client: Client, committed_only: bool) -> Self {
        Self {
            client,
            committed_only,
            positions: BTreeMap::new(),
            routes: BTreeMap::new(),
            round: 0,
            failing_since: None,
        }
    }

    pub fn assign(&mut self, positions: BTreeMap<PartitionName, Offset>) {
        self.positions = positions;
        self.routes.clear();
    }

    pub fn unassign(&mut self, partition: &PartitionName) {
        self.positions.remove(partition);
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// One round of fetches, each of which waits up to `wait` for records. A partition whose
    /// records have been removed up to beyond its position moves on to its log's start.
    pub fn poll(&mut self, wait: Duration) -> Result<Vec<Fetched>> {
        let mut fetched = Vec::new();
        match self.fetch_all(wait, &mut fetched) {
            Ok(()) => self.failing_since = None,
            Err(error) => {
                let since = self.failing_since.get_or_insert_with(Instant::now);
                if !error.is_retriable() || since.elapsed() > self.client.settings.timeout {
                    return Err(error);
                }
                self.routes.clear();
                std::thread::sleep(RETRY_PAUSE);
            }
        }
        Ok(fetched)
    }

    /// A partition that fails does not hold the others up.
    fn fetch_all(&mut self, wait: Duration, fetched: &mut Vec<Fetched>) -> Result<()> {
        let mut outcome = Ok(());
        if self.routes.is_empty() {
            self.routes = self.client.by_leader(self.positions.keys())?;
            let led = BTreeSet::from_iter(self.routes.values().flatten());
            if let Some(orphan) = self.positions.keys().find(|it| !led.contains(it)) {
                outcome = Err(no_leader(&orphan.topic));
            }
        }
        let mut fail = |error: ClientError| {
            if outcome.is_ok() || !error.is_retriable() {
                outcome = Err(error);
            }
        };
        self.round += 1;
        let mut asked = Vec::new();
        for (&node, partitions) in &self.routes {
            let request = self.request(partitions, wait);
            if !request.topics.is_empty() {
                let sent = self.client.with_node(node, |it| it.send(&request));
                sent.map_or_else(&mut fail, |()| asked.push(node));
            }
        }
        // No connection is used for anything else until its answer is in.
        let answers = Vec::from_iter(asked.into_iter().map(|node| {
            (self.client).with_node(node, |it| it.await_response::<FetchRequest>(wait))
        }));
        for answer in answers {
            let taken = answer.and_then(|answer| self.take(answer, fetched));
            taken.unwrap_or_else(&mut fail);
        }
        outcome
    }

    fn request(&self, partitions: &[PartitionName], wait: Duration) -> FetchRequest {
        let max_bytes = (ROUND_BYTES / self.routes.len()) as i32;
        let wanted = partitions.iter().filter_map(|name| {
            let partition = FetchPartition::default()
                .with_partition(name.index)
                .with_fetch_offset(self.positions.get(name)?.0)
                .with_partition_max_bytes(max_bytes);
            Some((name, partition))
        });
        let mut topics = Vec::from_iter(by_topic(wanted));
        let count = topics.len().max(1);
        topics.rotate_left(self.round % count);
        let topics = topics.into_iter().map(|(name, mut partitions)| {
            let turn = self.round / count % partitions.len();
            partitions.rotate_left(turn);
            FetchTopic::default()
                .with_topic(name)
                .with_partitions(partitions)
        });
        FetchRequest::default()
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(max_bytes)
            .with_isolation_level(self.committed_only.into())
            .with_topics(topics.collect())
    }

    fn take(&mut self, answer: FetchResponse, fetched: &mut Vec<Fetched>) -> Result<()> {
        let mut outcome = check(answer.error_code, None, || "a fetch was refused".into());
        for topic in answer.responses {
            for data in topic.partitions {
                let name = partition_name(&topic.topic, data.partition_index);
                let Some(&from) = self.positions.get(&name) else {
                    continue;
                };
                match self.read(name, from, data) {
                    Ok(found) => {
                        self.positions.insert(found.partition.clone(), found.next);
                        fetched.push(found);
                    }
                    Err(error) if error.is_retriable() => outcome = Err(error),
                    Err(error) => return Err(error),
                }
            }
        }
        outcome
    }

    fn read(&mut self, name: PartitionName, from: Offset, data: PartitionData) -> Result<Fetched> {
        let end = match self.committed_only {
            true => data.last_stable_offset,
            false => data.high_watermark,
        };
        let mut found = Fetched {
            partition: name.clone(),
            from,
            next: from,
            batches: Vec::new(),
            log_start: Offset(data.log_start_offset.max(0)),
            end: Offset(end),
        };
        if data.error_code == ErrorCode::OffsetOutOfRange.code() {
            let starts = self.client.offsets(&name.topic, Edge::LogStart)?;
            if let Some(&start) = starts.get(name.index as usize).filter(|it| **it > from) {
                (found.next, found.log_start, found.end) = (start, start, start.max(found.end));
                return Ok(found);
            }
        }
        check(data.error_code, None, || {
            format!("cannot read {name} at offset {from}")
        })?;
        let sifted = self.sift(data, &mut found);
        sifted.map_err(|cause| {
            ClientError::Failed(format!(
                "cannot read {name} at offset {}: {cause}",
                found.next
            ))
        })?;
        Ok(found)
    }

    fn sift(
        &self,
        data: PartitionData,
        found: &mut Fetched,
    ) -> std::result::Result<(), BatchError> {
        let mut aborts = data.aborted_transactions.unwrap_or_default();
        aborts.retain(|_| self.committed_only);
        aborts.sort_by_key(|it| std::cmp::Reverse(it.first_offset));
        let mut aborting = HashSet::new();
        for batch in record::split(data.records.unwrap_or_default()) {
            let batch = batch?;
            batch.verify_crc()?;
            let (header, last) = (batch.header, batch.header.last_offset());
            while let Some(abort) = aborts.pop_if(|it| it.first_offset <= last.0) {
                aborting.insert(abort.producer_id.0);
            }
            let is_aborted = header.transactional && aborting.contains(&header.producer_id);
            if header.control && is_aborted {
                let records = batch.records(MAX_INFLATED_BYTES)?;
                let first = records.iter().next().transpose()?;
                if first.and_then(|it| record::control_outcome(&it)) == Some(false) {
                    aborting.remove(&header.producer_id);
                }
            } else if !header.control
                && !is_aborted
                && header.record_count > 0
                && last >= found.next
            {
                found.batches.push(batch);
            }
            found.next = found.next.max(last + 1);
        }
        Ok(())
    }
}
