//! A producer that keeps five batches in flight, and retries as librdkafka does.
//!
//! After an error it lets the rest be answered, and starts again from the oldest. It takes a
//! success for the success of every earlier batch too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::future::Shared;
use futures_util::{FutureExt, TryFutureExt};

use super::broker::{Node, Phase};
use super::client::{Addressee, Client, REQUEST_TIMEOUT, is_passing};
use crate::model::{ApiError, Codec, ErrorCode, PartitionKey, Producer};
use crate::partition::{self, BatchValidator, Prepared, Produced, ProducerOrder};
use crate::record::{BatchHeader, BatchLimits, MAX_INFLATED_BYTES};
use crate::runtime::{Budget, within};
use crate::testing::simulation::journal::note;
use crate::testing::simulation::model::{Mark, Sent};
use crate::testing::simulation::script::pick;
use crate::testing::simulation::wire;
use crate::testing::simulation::workload::Lapse;

pub const DATA: &str = "data";
pub const PARTITIONS: i32 = 2;
const MAX_IN_FLIGHT: usize = 5;
const PRODUCE_TIMEOUT: Duration = Duration::from_secs(4);

pub type Batch = Vec<Rc<Sent>>;
type Answer = Shared<oneshot::Receiver<Result<(), ErrorCode>>>;

/// Starts one idempotent producer after another, since a partition is least sure of a new one.
pub async fn run(client: &mut Client) {
    while client.goes_on().await {
        let new_id = async |node: Rc<Node>| {
            let id = node.cluster.new_producer_id().await;
            id.map_err(|error| ApiError::from(error).code)
        };
        let id = client.ask(Addressee::Any, new_id).await;
        let id = id.expect("a producer id is given");
        client.site.promises.borrow_mut().note_producer_id(id);
        let index = client.rng.i32(0..PARTITIONS);
        let mut stream = Stream::new(index, Producer { id, epoch: 0 }, false);
        let batches = make_batches(client);
        let ids = ids_of(&batches);
        let delivered = stream.deliver(client, batches).await;
        delivered.expect("an idempotent producer is never refused for good");
        client.site.promises.borrow_mut().delivered.extend(ids);
    }
}

/// Some carry a marker that ends nothing, and that lets them into the disk's reserve.
pub fn make_batches(client: &mut Client) -> Vec<Batch> {
    let Client { site, rng, .. } = client;
    let mut batches = Vec::new();
    for _ in 0..pick(rng, [1, 2, 3, 9]) {
        let marks = Vec::from_iter((rng.u8(..3) == 0).then_some(Mark::PurgeBefore(0)));
        let record = |_| Sent {
            id: site.number(),
            timestamp: client.scheduler.now_ms(),
            padding: Some(0),
            marks: marks.clone(),
            ..Sent::default()
        };
        batches.push((0..rng.usize(1..=2)).map(record).map(Rc::new).collect());
    }
    batches
}

pub fn ids_of(batches: &[Batch]) -> Vec<u64> {
    batches.iter().flatten().map(|record| record.id).collect()
}

pub fn data_key(node: &Node, index: i32) -> Result<PartitionKey, ErrorCode> {
    let metadata = node.cluster.metadata();
    Ok(metadata.topic(DATA).map_err(|error| error.code)?.key(index))
}

/// What one producer sends to one partition.
pub struct Stream {
    index: i32,
    producer: Producer,
    is_transactional: bool,
    /// Of the oldest batch that is not delivered.
    sequence: i32,
    connection: Option<Connection>,
}

impl Stream {
    pub fn new(index: i32, producer: Producer, is_transactional: bool) -> Self {
        Self {
            index,
            producer,
            is_transactional,
            sequence: 0,
            connection: None,
        }
    }

    /// Returns once the application would have been told that all are delivered, or that one failed.
    pub async fn deliver(
        &mut self,
        client: &mut Client,
        batches: Vec<Batch>,
    ) -> Result<(), ErrorCode> {
        let mut pending = VecDeque::from(batches);
        while !pending.is_empty() {
            match self.attempt(client, &mut pending).await {
                Ok(()) => {}
                Err(ErrorCode::OutOfOrderSequenceNumber) if !self.is_transactional => {
                    note(format!("{:?} takes a new epoch", self.producer));
                    (self.producer.epoch, self.sequence) = (self.producer.epoch + 1, 0);
                }
                Err(code) if is_passing(code) => client.back_off().await,
                Err(code) => return Err(code),
            }
        }
        Ok(())
    }

    /// Sends until all is delivered or something fails. Gives the error of the oldest batch left.
    async fn attempt(
        &mut self,
        client: &mut Client,
        pending: &mut VecDeque<Batch>,
    ) -> Result<(), ErrorCode> {
        let leader = client.find(Addressee::Leader(DATA, self.index));
        let leader = leader.ok_or(ErrorCode::LeaderNotAvailable)?;
        let is_open = |it: &Connection| Rc::ptr_eq(&it.node, &leader);
        let connection = self.connection.take().filter(is_open);
        let mut connection = connection.unwrap_or_else(|| Connection::to(leader));
        let gap_us = pick(&mut client.rng, [0, 300, 20_000, 200_000]);
        let (mut in_flight, mut outcome) = (VecDeque::new(), Ok(()));
        // The first few of `pending`, which are answered and not delivered.
        let mut failed = 0;
        loop {
            while failed == 0 && in_flight.len() < pending.len().min(MAX_IN_FLIGHT) {
                if client.site.hazards.lapse == Some(Lapse::ConnectionsForgetRefusals) {
                    connection.order = new_order();
                }
                let batch = self.encode(pending, in_flight.len());
                in_flight.push_back(connection.produce(self.index, batch)?);
                let gap = Duration::from_micros(client.rng.u64(..=gap_us));
                client.scheduler.sleep(gap).await;
            }
            let Some(answer) = in_flight.pop_front() else {
                self.connection = Some(connection);
                return outcome;
            };
            let answer = within(&client.scheduler, REQUEST_TIMEOUT, answer).await;
            let answer = answer.and_then(Result::ok);
            let answer = answer.filter(|_| !client.loses_answer());
            let (producer, index, sequence) = (self.producer, self.index, self.sequence);
            note(format!(
                "{producer:?} to {index}, {failed} after {sequence}: {answer:?}"
            ));
            match answer.ok_or(ErrorCode::NetworkException)? {
                Ok(()) => {
                    let delivered = pending.drain(..=std::mem::take(&mut failed));
                    self.sequence += delivered.flatten().count() as i32;
                    outcome = Ok(());
                }
                Err(code) => (failed, outcome) = (failed + 1, outcome.and(Err(code))),
            }
        }
    }

    fn encode(&self, pending: &VecDeque<Batch>, place: usize) -> Bytes {
        let sequence = self.sequence + pending.range(..place).flatten().count() as i32;
        let sender = (self.producer, sequence, self.is_transactional);
        wire::encode(&pending[place], 1, Codec::None, Some(sender))
    }
}

/// The broker's end of one connection. It does what the handler of Produce does.
struct Connection {
    node: Rc<Node>,
    order: Rc<RefCell<ProducerOrder>>,
    last_answer: Option<Answer>,
}

fn new_order() -> Rc<RefCell<ProducerOrder>> {
    Rc::new(RefCell::new(ProducerOrder::new(&Budget::new(1 << 20))))
}

impl Connection {
    fn to(node: Rc<Node>) -> Self {
        Self {
            node,
            order: new_order(),
            last_answer: None,
        }
    }

    fn produce(&mut self, index: i32, batch: Bytes) -> Result<Answer, ErrorCode> {
        if self.node.phase.get() == Phase::Gone {
            return Err(ErrorCode::NetworkException);
        }
        let (order, scheduler) = (self.order.clone(), self.node.shard.scheduler().clone());
        let header = BatchHeader::peek(&batch).expect("a batch");
        let sent = (order.borrow_mut()).sent((DATA, index), &header, scheduler.uptime());
        let sent = sent.expect("a batch of an idempotent producer");
        let stored = self.store(index, batch, sent.is_follower);
        let (done, answer) = oneshot::channel();
        let answer = answer.shared();
        let earlier = self.last_answer.replace(answer.clone());
        self.node.shard.spawn(async move {
            if let Some(earlier) = earlier {
                earlier.await.ok();
            }
            let outcome = async { stored?.await }.await;
            let told = (order.borrow_mut()).answered(sent, outcome, scheduler.uptime());
            done.send(told.map(drop).map_err(|error| error.code)).ok();
        });
        Ok(answer)
    }

    fn store(
        &self,
        index: i32,
        batch: Bytes,
        is_follower: bool,
    ) -> Result<impl Future<Output = Result<Produced, ApiError>> + use<>, ApiError> {
        let metadata = self.node.cluster.metadata();
        let topic = metadata.topic(DATA)?;
        let validator = BatchValidator {
            name: &topic.partition_name(index),
            // So that a marker needs no guard.
            partition_count: 1,
            config: &topic.log_config,
            internal: false,
            may_delete: true,
            now_ms: self.node.shard.scheduler().now_ms(),
            limits: BatchLimits::inflated(MAX_INFLATED_BYTES),
        };
        let mut prepared: Prepared = partition::prepare(batch, &validator)?;
        prepared.is_follower = is_follower;
        let partition = self.node.partitions.get(topic.key(index))?;
        Ok(partition
            .produce(prepared, Some(PRODUCE_TIMEOUT))
            .err_into())
    }
}
