//! A transactional producer. Each transaction writes to both partitions and commits an offset.

use std::rc::Rc;
use std::time::Duration;

use super::audit::Transaction;
use super::broker::Node;
use super::client::{Addressee, Client};
use super::offsets;
use super::pipeline::{PARTITIONS, Stream, data_key, ids_of, make_batches};
use crate::coordinator::transactions::{Init, TransactionError, Transactions};
use crate::model::{ApiError, ErrorCode, OFFSETS_TOPIC, Producer, TRANSACTIONS_TOPIC};
use crate::testing::simulation::journal::note;

/// Each is also the name of its group.
pub const IDS: [&str; 2] = ["t0", "t1"];
const TIMEOUT: Duration = Duration::from_secs(6);

struct Transactor<'a> {
    client: &'a mut Client,
    id: &'static str,
    producer: Producer,
    streams: Vec<Stream>,
}

/// The last transaction is left open, for its coordinator to abort.
pub async fn run(client: &mut Client, id: &'static str) {
    let mut goes_on = client.goes_on().await;
    let mut last: Option<Producer> = None;
    while goes_on {
        let producer = init(client, id).await;
        match last.replace(producer) {
            Some(last) if last.id == producer.id => {
                assert!(last.epoch < producer.epoch, "an epoch is given twice");
            }
            Some(_) => panic!("a transactional id is forgotten"),
            None => (client.site.promises.borrow_mut()).note_producer_id(producer.id),
        }
        let stream = |index| Stream::new(index, producer, true);
        let mut transactor = Transactor {
            streams: (0..PARTITIONS).map(stream).collect(),
            client,
            id,
            producer,
        };
        while transactor.transact(goes_on).await {
            goes_on = transactor.client.goes_on().await;
        }
        goes_on = goes_on && client.goes_on().await;
    }
}

async fn init(client: &mut Client, id: &'static str) -> Producer {
    let init = Init {
        timeout_ms: TIMEOUT.as_millis() as i32,
        current: None,
    };
    let ask = async move |node: Rc<Node>| {
        let asked = Transactions::ask(&node.shard, id, async move |at, id| at.init(id, init).await);
        asked.await.map_err(code)
    };
    let coordinator = Addressee::Coordinator(TRANSACTIONS_TOPIC, id);
    let producer = client.ask(coordinator, ask).await;
    producer.expect("a transactional producer can start")
}

fn code(error: TransactionError) -> ErrorCode {
    ApiError::from(error).code
}

impl Transactor<'_> {
    /// Says whether the producer can go on in its epoch.
    async fn transact(&mut self, may_end: bool) -> bool {
        let mut transaction = Transaction {
            group: self.id,
            offset: self.client.site.number(),
            records: Vec::new(),
            is_committed: Some(false),
        };
        let roll = self.client.rng.u8(..10);
        let (commits, ends) = (roll < 7, may_end && roll < 9);
        let mut outcome = self.write(&mut transaction).await;
        if outcome.is_ok() && ends {
            outcome = self.end(commits).await;
            // An attempt whose answer was lost may have done it.
            transaction.is_committed = Some(commits).filter(|_| outcome.is_ok() || !commits);
        }
        note(format!("{:?} {transaction:?}: {outcome:?}", self.producer));
        let is_fenced = |code| {
            use ErrorCode::{InvalidProducerEpoch, InvalidTxnState, ProducerFenced};
            matches!(
                code,
                InvalidProducerEpoch | InvalidTxnState | ProducerFenced
            )
        };
        assert!(
            outcome.err().is_none_or(is_fenced),
            "a transaction got {outcome:?}"
        );
        let promises = &self.client.site.promises;
        promises.borrow_mut().transactions.push(transaction);
        outcome.is_ok() && ends
    }

    async fn write(&mut self, transaction: &mut Transaction) -> Result<(), ErrorCode> {
        for index in 0..PARTITIONS {
            self.add(Some(index)).await?;
            let batches = make_batches(self.client);
            transaction.records.extend(ids_of(&batches));
            let stream = &mut self.streams[index as usize];
            stream.deliver(self.client, batches).await?;
        }
        self.add(None).await?;
        let producer = Some(self.producer);
        offsets::commit(self.client, self.id, transaction.offset, producer).await
    }

    /// A partition of data, or with `None` the one that has the group's offsets.
    async fn add(&mut self, index: Option<i32>) -> Result<(), ErrorCode> {
        let (id, producer, connection) = (self.id, self.producer, self.client.site.number());
        let add = async move |node: Rc<Node>| {
            let key = match index {
                Some(index) => data_key(&node, index)?,
                None => {
                    let topic = node.cluster.internal_topic(OFFSETS_TOPIC).await;
                    let topic = topic.map_err(|_| ErrorCode::CoordinatorNotAvailable)?;
                    topic.key(topic.index_for(id))
                }
            };
            let partitions = (vec![key], node.cluster.metadata().version);
            let asked = Transactions::ask(&node.shard, id, async move |at, id| {
                at.add(id, producer, partitions, connection).await
            });
            asked.await.map_err(code)
        };
        self.client.ask(self.coordinator(), add).await
    }

    async fn end(&mut self, commit: bool) -> Result<(), ErrorCode> {
        let (id, producer, connection) = (self.id, self.producer, self.client.site.number());
        let end = async move |node: Rc<Node>| {
            let asked = Transactions::ask(&node.shard, id, async move |at, id| {
                at.end(id, producer, commit, connection).await
            });
            asked.await.map_err(code)
        };
        self.client.ask(self.coordinator(), end).await
    }

    fn coordinator(&self) -> Addressee {
        Addressee::Coordinator(TRANSACTIONS_TOPIC, self.id)
    }
}
