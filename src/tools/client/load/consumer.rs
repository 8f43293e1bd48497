//! A thread of consumers. Each is given its partitions, and joins no group.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::audit::Audit;
use super::routes::Routes;
use super::shared::{Measure, Shared, TICK, nanos};
use super::source::Stamp;
use crate::model::{ErrorCode, NodeId, Offset};
use crate::record::{self, BatchError, MAX_INFLATED_BYTES};
use crate::tools::client::connection::Connection;
use crate::tools::client::{ClientError, Edge, Result, check, cluster, socket};

const MAX_WAIT_MS: i32 = 200;
const PARTITION_BYTES: i32 = 1 << 20;
const RESPONSE_BYTES: i32 = 8 << 20;
/// How long a new leader may take to show all that the old one acknowledged.
const CATCH_UP_NS: u64 = 5_000_000_000;

pub struct Cursor {
    pub audit: Audit,
    position: Offset,
    /// The node that a fetch for it is waiting on.
    asked: Option<NodeId>,
    retry_ns: u64,
    finished: bool,
}

pub struct Consumer {
    pub topic: usize,
    /// By partition.
    pub cursors: BTreeMap<usize, Cursor>,
    links: Vec<Link>,
    /// Rotates the partitions in a request, since a full response starves those at its end.
    turn: usize,
    progress_ns: u64,
}

struct Link {
    node: NodeId,
    connection: Connection,
    /// When the fetch in flight left, and whether the producers had finished by then.
    fetch: Option<(u64, bool)>,
}

/// What the consumers of one thread share.
pub struct Consuming<'a> {
    shared: &'a Shared<'a>,
    routes: Routes<'a>,
    pub measure: Measure,
}

impl<'a> Consuming<'a> {
    pub fn new(shared: &'a Shared<'a>, routes: Routes<'a>) -> Self {
        Self {
            shared,
            routes,
            measure: Measure::default(),
        }
    }

    /// Connects a consumer of these partitions, which starts at these offsets.
    pub fn connect(&mut self, topic: usize, starts: Vec<(usize, Offset)>) -> Result<Consumer> {
        let mut consumer = Consumer {
            topic,
            cursors: BTreeMap::new(),
            links: Vec::new(),
            turn: 0,
            progress_ns: 0,
        };
        for (partition, position) in starts {
            let cursor = Cursor {
                audit: Audit::default(),
                position,
                asked: None,
                retry_ns: 0,
                finished: false,
            };
            consumer.cursors.insert(partition, cursor);
            if let Some(leader) = self.routes.leader(topic, partition) {
                link(&mut consumer.links, leader, &mut self.routes)?;
            }
        }
        Ok(consumer)
    }

    /// Consumes until the producers have finished and every partition is read to its end.
    pub fn drive(&mut self, consumers: &mut [Consumer]) -> Result<()> {
        while !self.shared.aborted.load(Relaxed) && !consumers.iter().all(Consumer::is_finished) {
            self.routes.refresh_if_due(self.shared.now_ns())?;
            for consumer in &mut *consumers {
                consumer.fetch(self)?;
            }
            let links = consumers.iter().flat_map(|consumer| &consumer.links);
            let interests = links.map(|link| link.connection.interest());
            let mut ready = socket::wait(interests, TICK).into_iter();
            for consumer in &mut *consumers {
                let mut index = 0;
                for is_ready in ready.by_ref().take(consumer.links.len()) {
                    let kept = !is_ready || consumer.receive(index, self)?;
                    index += usize::from(kept);
                }
            }
        }
        Ok(())
    }

    /// Audits and times the records of one partition's answer.
    fn consume(
        &mut self,
        cursor: &mut Cursor,
        batches: Bytes,
    ) -> std::result::Result<(), BatchError> {
        let (shared, now_ns) = (self.shared, self.shared.now_ns());
        let live = shared.workload.producers > 0;
        let timed = live && now_ns >= nanos(shared.workload.warm_up);
        let (mut records, mut bytes) = (0, 0);
        for batch in record::split(batches) {
            let batch = batch?;
            batch.verify_crc()?;
            if !batch.header.is_control() {
                for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
                    let record = record?;
                    if record.offset < cursor.position {
                        continue;
                    }
                    let value = record.value.unwrap_or_default();
                    let stamp = Stamp::read(value).filter(|stamp| !live || stamp.run == shared.run);
                    cursor.audit.see(stamp);
                    if let Some(stamp) = stamp.filter(|_| timed) {
                        self.measure.time(stamp.due_ns, now_ns, 1);
                    }
                    records += 1;
                    bytes += value.len() as u64;
                }
            }
            cursor.position = cursor.position.max(batch.header.last_offset() + 1);
        }
        self.measure.arrive(shared, now_ns, records, bytes);
        shared.consumed.fetch_add(records, Relaxed);
        Ok(())
    }
}

/// The index of the link to `node`, unless it cannot be reached now.
fn link(links: &mut Vec<Link>, node: NodeId, routes: &mut Routes) -> Result<Option<usize>> {
    if let Some(index) = links.iter().position(|link| link.node == node) {
        return Ok(Some(index));
    }
    Ok(routes.dial(node)?.map(|connection| {
        links.push(Link {
            node,
            connection,
            fetch: None,
        });
        links.len() - 1
    }))
}

impl Consumer {
    fn is_finished(&self) -> bool {
        self.cursors.values().all(|cursor| cursor.finished)
    }

    /// Sends a fetch to each leader that has none.
    fn fetch(&mut self, thread: &mut Consuming) -> Result<()> {
        let (shared, now_ns) = (thread.shared, thread.shared.now_ns());
        let closing = shared.goals.get().is_some();
        if !closing || self.is_finished() {
            self.progress_ns = now_ns;
        } else if now_ns - self.progress_ns > nanos(shared.timeout) + CATCH_UP_NS {
            return Err(thread.routes.give_up("a consumer got no further"));
        }
        let patience_ns = nanos(shared.timeout) / 2 + MAX_WAIT_MS as u64 * 1_000_000;
        let stuck = |link: &Link| {
            link.fetch
                .is_some_and(|(sent, _)| now_ns - sent > patience_ns)
        };
        if let Some(index) = self.links.iter().position(stuck) {
            self.drop_link(index, self.links[index].connection.timed_out(), thread)?;
        }
        if shared.paused.load(Relaxed) {
            return Ok(());
        }
        let mut wanted: Vec<Vec<FetchPartition>> = Vec::new();
        for (&partition, cursor) in &mut self.cursors {
            if cursor.asked.is_none()
                && !cursor.finished
                && cursor.retry_ns <= now_ns
                && let Some(leader) = thread.routes.leader(self.topic, partition)
                && let Some(index) = link(&mut self.links, leader, &mut thread.routes)?
                && self.links[index].fetch.is_none()
            {
                cursor.asked = Some(leader);
                wanted.resize_with(self.links.len(), Vec::new);
                wanted[index].push(
                    FetchPartition::default()
                        .with_partition(partition as i32)
                        .with_fetch_offset(cursor.position.0)
                        .with_partition_max_bytes(PARTITION_BYTES),
                );
            }
        }
        // Backwards, because a link that fails is removed.
        for (index, mut partitions) in wanted.into_iter().enumerate().rev() {
            if partitions.is_empty() {
                continue;
            }
            self.turn += (RESPONSE_BYTES / PARTITION_BYTES) as usize - 1;
            let first = self.turn % partitions.len();
            partitions.rotate_left(first);
            let topic = FetchTopic::default()
                .with_topic(cluster::topic(&shared.topics[self.topic].name))
                .with_partitions(partitions);
            let request = FetchRequest::default()
                .with_max_wait_ms(if closing { 10 } else { MAX_WAIT_MS })
                .with_min_bytes(1)
                .with_max_bytes(RESPONSE_BYTES)
                .with_topics(vec![topic]);
            self.links[index].fetch = Some((now_ns, closing));
            if let Err(error) = self.links[index].connection.send(&request) {
                self.drop_link(index, error, thread)?;
            }
        }
        Ok(())
    }

    /// Handles what has arrived on a link. Says whether the link is still there.
    fn receive(&mut self, index: usize, thread: &mut Consuming) -> Result<bool> {
        let link = &mut self.links[index];
        if let Err(error) = link.connection.transfer() {
            return self.drop_link(index, error, thread).map(|()| false);
        }
        let Some(response) = link.connection.response::<FetchRequest>()? else {
            return Ok(true);
        };
        let (node, closing) = (link.node, link.fetch.take().is_some_and(|fetch| fetch.1));
        let refusal = check(response.error_code, None, || "a fetch was refused".into());
        let retry_ns = refusal.map_or_else(|error| thread.routes.absorb(error), |()| Ok(0))?;
        self.release(node, retry_ns);
        self.read(response, closing, thread).map(|()| true)
    }

    fn read(
        &mut self,
        response: FetchResponse,
        closing: bool,
        thread: &mut Consuming,
    ) -> Result<()> {
        let shared = thread.shared;
        let name = &shared.topics[self.topic].name;
        for answer in response.responses.into_iter().flat_map(|t| t.partitions) {
            let partition = answer.partition_index as usize;
            let Some(cursor) = self.cursors.get_mut(&partition) else {
                continue;
            };
            let before = cursor.position;
            match check(answer.error_code, None, || format!("{name}-{partition}")) {
                Ok(()) => {}
                Err(error) if error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                    // Retention has passed this consumer, or else the broker has lost records.
                    let starts = thread.routes.client.offsets(name, Edge::LogStart)?;
                    let start = starts.get(partition).filter(|start| **start > before);
                    cursor.position = *start.ok_or_else(|| {
                        let what = format!("{name}-{partition} now ends below offset {before}");
                        ClientError::Failed(format!("{what}: the broker has lost records"))
                    })?;
                    continue;
                }
                Err(error) => {
                    cursor.retry_ns = thread.routes.absorb(error)?;
                    continue;
                }
            }
            if let Some(batches) = answer.records.filter(|batches| !batches.is_empty()) {
                thread.consume(cursor, batches).map_err(|cause| {
                    ClientError::Failed(format!("{name}-{partition} at offset {before}: {cause}"))
                })?;
            }
            if cursor.position > before {
                self.progress_ns = shared.now_ns();
            }
            if let Some(goals) = shared.goals.get().filter(|_| closing) {
                let at_end = cursor.position >= Offset(answer.high_watermark);
                let waited = shared.now_ns() - self.progress_ns > CATCH_UP_NS;
                let at_goal = cursor.position >= goals[self.topic][partition];
                cursor.finished = at_goal || (at_end && waited);
            }
        }
        Ok(())
    }

    fn drop_link(
        &mut self,
        index: usize,
        error: ClientError,
        thread: &mut Consuming,
    ) -> Result<()> {
        let retry_ns = thread.routes.absorb(error)?;
        let node = self.links.remove(index).node;
        self.release(node, retry_ns);
        Ok(())
    }

    fn release(&mut self, node: NodeId, retry_ns: u64) {
        let cursors = self.cursors.values_mut();
        for cursor in cursors.filter(|cursor| cursor.asked == Some(node)) {
            (cursor.asked, cursor.retry_ns) = (None, retry_ns);
        }
    }
}
