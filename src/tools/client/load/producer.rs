//! A thread of idempotent producers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::batch_queue::BatchQueue;
use super::lifetimes::Lifetimes;
use super::routes::Routes;
use super::shared::{Measure, Shared, TICK, nanos};
use super::source::{Source, Stamp};
use crate::model::{self, ErrorCode, NodeId, Offset};
use crate::tools::client::connection::Connection;
use crate::tools::client::{ClientError, Result, check, socket};

/// A smaller batch is copied into its request, which costs less than a slice of its own.
const INLINE_BYTES: usize = 4096;

pub struct Producer {
    pub topic: usize,
    /// Among the producers of its topic.
    pub index: u32,
    pub lanes: Vec<BatchQueue>,
    identity: model::Producer,
    lifetimes: Lifetimes,
    /// Record `n` of the run belongs to producer `n % stride`, and this is the next of its own.
    next: u64,
    stride: u64,
    generated: u64,
    /// The lanes that have something to send.
    listed: VecDeque<usize>,
    /// The lane that takes records without a key until its batch is sealed.
    sticky: usize,
    unsent_bytes: usize,
    unacknowledged: u64,
    /// When it last had nothing outstanding, or got an acknowledgement.
    progress_ns: u64,
    links: Vec<Link>,
}

struct Link {
    node: NodeId,
    connection: Connection,
    /// For each request in flight, when it left and the lanes that it carries.
    requests: VecDeque<(u64, Vec<usize>)>,
}

/// What the producers of one thread share.
pub struct Producing<'a> {
    shared: &'a Shared<'a>,
    routes: Routes<'a>,
    source: Source,
    pub measure: Measure,
    /// Records that were due before the end, and that the broker left no room to send.
    pub never_sent: u64,
}

impl<'a> Producing<'a> {
    pub fn new(shared: &'a Shared<'a>, routes: Routes<'a>) -> Self {
        Self {
            shared,
            routes,
            source: Source::new(shared.workload, shared.run),
            measure: Measure::default(),
            never_sent: 0,
        }
    }

    /// Registers and connects the run's `number`th producer.
    pub fn connect(&mut self, number: usize) -> Result<Producer> {
        let topics = &self.shared.topics;
        let (topic, index) = (number % topics.len(), number / topics.len());
        let partitions = topics[topic].partitions.len();
        let mut producer = Producer {
            topic,
            index: index as u32,
            lanes: (0..partitions).map(|_| BatchQueue::default()).collect(),
            identity: self.routes.client.new_producer()?,
            lifetimes: Lifetimes::default(),
            next: number as u64,
            stride: (topics.len() * self.shared.workload.producers) as u64,
            generated: 0,
            listed: VecDeque::new(),
            sticky: index * partitions / self.shared.workload.producers,
            unsent_bytes: 0,
            unacknowledged: 0,
            progress_ns: 0,
            links: Vec::new(),
        };
        for node in topics[topic].leaders() {
            producer.link(node, &mut self.routes)?;
        }
        Ok(producer)
    }

    /// Produces until the end of the run, and then until everything is acknowledged.
    pub fn drive(&mut self, producers: &mut [Producer]) -> Result<()> {
        // By default a sleep may be 50 µs late.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        while !self.shared.aborted.load(Relaxed) {
            self.routes.refresh_if_due(self.shared.now_ns())?;
            let mut wake_ns = self.shared.now_ns() + nanos(TICK);
            let mut finished = true;
            for producer in &mut *producers {
                let (more, next_ns) = producer.advance(self)?;
                wake_ns = wake_ns.min(next_ns);
                finished &= !more && producer.unacknowledged == 0;
            }
            if finished {
                break;
            }
            let pause = Duration::from_nanos(wake_ns.saturating_sub(self.shared.now_ns()));
            let links = producers.iter().flat_map(|producer| &producer.links);
            let interests = links.map(|link| link.connection.interest());
            let mut ready = socket::wait(interests, pause).into_iter();
            for producer in &mut *producers {
                let mut index = 0;
                for is_ready in ready.by_ref().take(producer.links.len()) {
                    let kept = !is_ready || producer.receive(index, self)?;
                    index += usize::from(kept);
                }
            }
        }
        producers.iter().for_each(|p| self.count_never_sent(p));
        Ok(())
    }

    /// Leaving these out would hide the worst of an overload, so they count as if sent at the end.
    fn count_never_sent(&mut self, producer: &Producer) {
        let (workload, end_ns) = (self.shared.workload, self.shared.end_ns());
        if workload.rate == 0.0 || workload.records.is_some() || end_ns == u64::MAX {
            return;
        }
        let due = (end_ns as f64 * workload.rate / 1e9) as u64;
        let left = due.saturating_sub(producer.next).div_ceil(producer.stride);
        let step = left.div_ceil(10_000).max(1);
        for skipped in (0..left).step_by(step as usize) {
            let due_ns = due_ns(producer.next + skipped * producer.stride, workload.rate);
            self.measure.time(due_ns, end_ns, step.min(left - skipped));
        }
        self.never_sent += left;
    }
}

#[inline]
fn due_ns(record: u64, rate: f64) -> u64 {
    (record as f64 * (1e9 / rate)) as u64
}

impl Producer {
    /// Generates and sends what it can. Gives whether more records will come, and when to call again.
    fn advance(&mut self, thread: &mut Producing) -> Result<(bool, u64)> {
        let shared = thread.shared;
        let now_ns = shared.now_ns();
        if self.unacknowledged == 0 {
            self.progress_ns = now_ns;
        } else if now_ns.saturating_sub(self.progress_ns) > nanos(shared.timeout) {
            return Err(thread.routes.give_up("a producer got no acknowledgement"));
        }
        // A node that has frozen closes nothing, and its partitions may have moved long ago.
        let stuck = |link: &Link| {
            let oldest = link.requests.front();
            oldest.is_some_and(|(sent_ns, _)| now_ns - sent_ns > nanos(shared.timeout) / 2)
        };
        if let Some(index) = self.links.iter().position(stuck) {
            self.drop_link(index, self.links[index].connection.timed_out(), thread)?;
        }
        let (limit, rate) = (shared.workload.records, shared.workload.rate);
        let limit = limit.unwrap_or(u64::MAX);
        let more = |producer: &Self| producer.next < limit && now_ns < shared.end_ns();
        // Once the time is up, the records that fell due within it get one last chance.
        let horizon_ns = now_ns.min(shared.end_ns());
        if more(self) || rate > 0.0 {
            self.generate(thread, horizon_ns, limit)?;
        }
        let mut wake_ns = self.send(thread, more(self))?;
        if more(self) && self.has_room(shared) {
            wake_ns = wake_ns.min(if rate > 0.0 {
                due_ns(self.next, rate)
            } else {
                0
            });
        }
        Ok((more(self), wake_ns))
    }

    /// Records wait outside the generator, where they take no memory but still grow late.
    fn has_room(&self, shared: &Shared) -> bool {
        let workload = shared.workload;
        let free = |link: &Link| link.requests.len() < workload.in_flight;
        self.unsent_bytes < workload.request_bytes.max(1)
            && (self.links.is_empty() || self.links.iter().any(free))
    }

    fn generate(&mut self, thread: &mut Producing, now_ns: u64, limit: u64) -> Result<()> {
        let shared = thread.shared;
        let workload = shared.workload;
        if !self.has_room(shared) {
            return Ok(());
        }
        let timestamp = shared.timestamp(now_ns);
        while self.next < limit && self.unsent_bytes < workload.request_bytes.max(1) {
            let due_ns = match workload.rate > 0.0 {
                true => due_ns(self.next, workload.rate),
                false => now_ns,
            };
            if due_ns > now_ns {
                break;
            }
            let in_topic = self.generated * workload.producers as u64 + u64::from(self.index);
            let key = thread.source.key(in_topic);
            let partition = match &key {
                Some(key) => key.partition(self.lanes.len()),
                None if self.lanes[self.sticky].is_open() => self.sticky,
                None => {
                    self.sticky = (self.sticky + 1) % self.lanes.len();
                    self.sticky
                }
            };
            let lane = &mut self.lanes[partition];
            let value = thread.source.value(Stamp {
                run: shared.run,
                producer: self.index,
                sequence: lane.pushed,
                due_ns,
            });
            let headers = self.lifetimes.headers(workload, key, lane);
            let key = key.map(|key| key.text());
            let key = key.as_ref().map(|key| &key[..]);
            let size = lane.push(
                (workload, self.identity),
                (due_ns, timestamp),
                (key, value),
                headers,
            );
            if lane.is_full(size, workload.batch_bytes) {
                lane.seal()?;
            }
            self.list(partition);
            self.unsent_bytes += size;
            self.unacknowledged += 1;
            self.generated += 1;
            self.next += self.stride;
        }
        Ok(())
    }

    #[inline]
    fn list(&mut self, partition: usize) {
        if !std::mem::replace(&mut self.lanes[partition].listed, true) {
            self.listed.push_back(partition);
        }
    }

    /// Sends at most one request to each node. Gives the time at which more could go.
    fn send(&mut self, thread: &mut Producing, more: bool) -> Result<u64> {
        let (workload, now_ns) = (thread.shared.workload, thread.shared.now_ns());
        let lingers = more && self.unsent_bytes < workload.request_bytes;
        let linger_ns = if lingers { nanos(workload.linger) } else { 0 };
        let mut wake_ns = u64::MAX;
        let mut requests: Vec<Vec<(usize, Bytes)>> = Vec::new();
        for _ in 0..self.listed.len() {
            let Some(partition) = self.listed.pop_front() else {
                break;
            };
            if let Some(leader) = thread.routes.leader(self.topic, partition)
                && let Some(ready_ns) = self.lanes[partition].ready_ns(leader, linger_ns)
                && let Some(link) = self.link(leader, &mut thread.routes)?
                && self.links[link].requests.len() < workload.in_flight
            {
                let lane = &mut self.lanes[partition];
                if ready_ns <= now_ns {
                    let (batch, size_bytes) = lane.take(leader)?;
                    self.unsent_bytes -= size_bytes;
                    requests.resize_with(self.links.len(), Vec::new);
                    requests[link].push((partition, batch));
                }
                if lane.has_unsent() {
                    wake_ns = wake_ns.min(ready_ns);
                }
            }
            self.lanes[partition].listed = false;
            if self.lanes[partition].has_unsent() {
                self.list(partition);
            }
        }
        // Backwards, because a link that fails is removed.
        for (index, batches) in requests.into_iter().enumerate().rev() {
            if batches.is_empty() {
                continue;
            }
            let link = &mut self.links[index];
            let partitions = batches.iter().map(|(partition, _)| *partition).collect();
            link.requests.push_back((now_ns, partitions));
            let body = encode(thread.shared, self.topic, batches);
            if let Err(error) = link.connection.send_encoded::<ProduceRequest>(body) {
                self.drop_link(index, error, thread)?;
            }
        }
        Ok(wake_ns)
    }

    /// The index of the link to `node`, unless it cannot be reached now.
    fn link(&mut self, node: NodeId, routes: &mut Routes) -> Result<Option<usize>> {
        if let Some(index) = self.links.iter().position(|link| link.node == node) {
            return Ok(Some(index));
        }
        Ok(routes.dial(node)?.map(|connection| {
            self.links.push(Link {
                node,
                connection,
                requests: VecDeque::new(),
            });
            self.links.len() - 1
        }))
    }

    /// Handles what has arrived on a link. Says whether the link is still there.
    fn receive(&mut self, index: usize, thread: &mut Producing) -> Result<bool> {
        if let Err(error) = self.links[index].connection.transfer() {
            return self.drop_link(index, error, thread).map(|()| false);
        }
        while let Some(response) = self.links[index].connection.response::<ProduceRequest>()? {
            let (_, partitions) = self.links[index].requests.pop_front().unwrap_or_default();
            self.acknowledge(partitions, response, thread)?;
        }
        Ok(true)
    }

    fn acknowledge(
        &mut self,
        mut partitions: Vec<usize>,
        response: ProduceResponse,
        thread: &mut Producing,
    ) -> Result<()> {
        let (shared, now_ns) = (thread.shared, thread.shared.now_ns());
        let topics = response.responses.into_iter();
        let mut answers: Vec<_> = topics.flat_map(|topic| topic.partition_responses).collect();
        answers.sort_unstable_by_key(|answer| answer.index);
        partitions.sort_unstable();
        let answered = answers.iter().map(|answer| answer.index as usize);
        if !answered.eq(partitions.iter().copied()) {
            let message = "a produce response names other partitions than its request";
            return Err(ClientError::Failed(message.into()));
        }
        let mut acknowledged = 0;
        for (partition, answer) in partitions.into_iter().zip(answers) {
            let lane = &mut self.lanes[partition];
            let verdict = check(answer.error_code, answer.error_message.as_deref(), || {
                let topic = &shared.topics[self.topic].name;
                format!("{topic}-{partition} refused a batch")
            });
            match verdict {
                _ if lane.has_failed() => self.fail(partition, now_ns),
                Err(error) if error.code() != Some(ErrorCode::DuplicateSequenceNumber) => {
                    self.fail(partition, thread.routes.absorb(error)?);
                }
                _ => {
                    let tally = lane.succeed(Offset(answer.base_offset)).unwrap_or_default();
                    let records = u64::from(tally.records);
                    let bytes = records * shared.workload.value_bytes as u64;
                    if thread.measure.arrive(shared, now_ns, records, bytes) {
                        for (due_ns, count) in tally.dues {
                            thread.measure.time(due_ns, now_ns, count.into());
                        }
                    }
                    acknowledged += records;
                    self.progress_ns = now_ns;
                }
            }
        }
        self.unacknowledged -= acknowledged;
        shared.acknowledged.fetch_add(acknowledged, Relaxed);
        Ok(())
    }

    fn drop_link(
        &mut self,
        index: usize,
        error: ClientError,
        thread: &mut Producing,
    ) -> Result<()> {
        let retry_ns = thread.routes.absorb(error)?;
        for (_, partitions) in self.links.remove(index).requests {
            partitions.into_iter().for_each(|p| self.fail(p, retry_ns));
        }
        Ok(())
    }

    fn fail(&mut self, partition: usize, retry_ns: u64) {
        self.unsent_bytes += self.lanes[partition].fail(retry_ns);
        self.list(partition);
    }
}

/// The body of a Produce request of versions 3 to 8, which refers to large batches without copying.
fn encode(shared: &Shared, topic: usize, batches: Vec<(usize, Bytes)>) -> Vec<Bytes> {
    const NO_TRANSACTION: i16 = -1;
    const ACKS_ALL: i16 = -1;
    let name = shared.topics[topic].name.as_bytes();
    let inline = batches.iter().map(|(_, batch)| batch.len());
    let inline: usize = inline.filter(|size| *size < INLINE_BYTES).sum();
    let mut out = BytesMut::with_capacity(18 + name.len() + 8 * batches.len() + inline);
    out.put_i16(NO_TRANSACTION);
    out.put_i16(ACKS_ALL);
    out.put_i32(i32::try_from(shared.timeout.as_millis() / 2).unwrap_or(i32::MAX));
    out.put_i32(1);
    out.put_i16(name.len() as i16);
    out.put_slice(name);
    out.put_i32(batches.len() as i32);
    let mut parts = Vec::new();
    for (partition, batch) in batches {
        out.put_i32(partition as i32);
        out.put_i32(batch.len() as i32);
        if batch.len() < INLINE_BYTES {
            out.put_slice(&batch);
        } else {
            parts.extend([out.split().freeze(), batch]);
        }
    }
    parts.push(out.freeze());
    parts
}
