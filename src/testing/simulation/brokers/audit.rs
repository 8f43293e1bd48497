//! What clients were told, and whether the brokers hold to it.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use super::broker::{Broker, Node, Phase};
use super::client::{Addressee, Client, Site};
use super::pipeline::{DATA, PARTITIONS, data_key};
use super::{admin, members, offsets, transactor};
use crate::model::{ErrorCode, FormatLevel};
use crate::partition::directory_name;
use crate::testing::simulation::journal::note;
use crate::testing::simulation::machine::{Crash, ROOT};
use crate::testing::simulation::observe::Sample;
use crate::testing::simulation::{Executor, wire};

#[derive(Default)]
pub struct Promises {
    pub topics: admin::Topics,
    /// The records of idempotent producers, by id.
    pub delivered: Vec<u64>,
    /// Those of one producer are in order.
    pub transactions: Vec<Transaction>,
    pub work: members::Work,
    producer_ids: BTreeSet<i64>,
}

#[derive(Debug)]
pub struct Transaction {
    pub group: &'static str,
    pub offset: u64,
    pub records: Vec<u64>,
    /// `None` if its producer asked for a commit, and never learnt the outcome.
    pub is_committed: Option<bool>,
}

impl Promises {
    pub fn note_producer_id(&mut self, id: i64) {
        let is_new = self.producer_ids.insert(id);
        assert!(is_new, "producer id {id} is given twice");
    }
}

/// No node acts on a level while another's directory would let in a build that does not know it.
pub fn check_format_level(brokers: &[Broker]) {
    for node in brokers.iter().filter_map(|broker| broker.node.as_ref()) {
        let level = node.cluster.metadata().format_level;
        let allows = |it: &Broker| it.format().is_none_or(|it| it >= level) && it.highest >= level;
        assert!(
            brokers.iter().all(allows),
            "the format level has risen too soon"
        );
    }
}

pub fn is_at_latest_level(node: &Node) -> bool {
    node.cluster.metadata().format_level == FormatLevel::LATEST
}

/// In any of its replicas.
pub fn has_no_open_transaction(node: &Node) -> bool {
    node.partitions.keys().into_iter().all(|key| {
        let marks = node.partitions.get(key).map(|partition| partition.marks());
        marks.is_ok_and(|marks| marks.last_stable == marks.high_watermark)
    })
}

/// No client is at work any more, and no transaction is open.
pub fn check_all(site: &Rc<Site>, executor: &Rc<Executor>) {
    executor.block_on(members::drain(&mut Client::new(site, executor)));
    let promises = site.promises.take();
    for node in site.ready_nodes() {
        admin::check(&node.cluster.metadata(), &promises.topics);
    }
    let (client, mut found) = (&mut Client::new(site, executor), BTreeSet::new());
    for index in 0..PARTITIONS {
        let read = async move |node: Rc<Node>| read_committed(&node, index).await;
        let ids = executor.block_on(client.ask(Addressee::Leader(DATA, index), read));
        for id in ids.expect("a partition can be read") {
            assert!(found.insert(id), "record {id} is stored twice");
        }
    }
    for id in &promises.delivered {
        assert!(found.contains(id), "a delivered record is missing: {id}");
    }
    let missed = Vec::from_iter(promises.work.seen.symmetric_difference(&found));
    assert!(
        missed.is_empty(),
        "a share group gets other records than a consumer: {missed:?}"
    );
    for group in transactor::IDS {
        let mut offset = None;
        for transaction in promises.transactions.iter().filter(|it| it.group == group) {
            let mut seen = transaction.records.iter().map(|id| found.contains(id));
            let is_committed = transaction.is_committed;
            let is_committed = is_committed.unwrap_or_else(|| seen.clone().any(|is| is));
            match is_committed {
                true => assert!(
                    seen.all(|is_there| is_there),
                    "a delivered record is missing: {transaction:?}"
                ),
                false => assert!(
                    !seen.any(|is_there| is_there),
                    "an aborted record is read: {transaction:?}"
                ),
            }
            offset = is_committed.then_some(transaction.offset).or(offset);
        }
        let position = executor.block_on(offsets::position(client, group));
        assert_eq!(
            position, offset,
            "an offset is not as its transaction ended"
        );
    }
}

async fn read_committed(node: &Node, index: i32) -> Result<Vec<u64>, ErrorCode> {
    let partition = node.serving(data_key(node, index)?);
    let partition = partition.ok_or(ErrorCode::NotLeaderOrFollower)?;
    let (mut ids, mut from) = (Vec::new(), 0);
    while (from as i64) < partition.marks().high_watermark.0 {
        let sample = Sample::take(&partition, from, true, 1 << 20).await;
        let reading = sample.map_err(|error| error.code)?.reading;
        assert!(reading.next > from, "a transaction never ends");
        let values = reading.records.iter().flat_map(|it| &it.1.value);
        ids.extend(values.flat_map(|value| wire::ids_in(value)));
        from = reading.next;
    }
    Ok(ids)
}

/// A single node that starts without a partition's directory must not give its offsets out again.
pub fn check_lost_directory(broker: &mut Broker, site: &Site, executor: &Rc<Executor>) {
    let node = site.ready_nodes().remove(0);
    let key = data_key(&node, 0).expect("the topic of data");
    if node.serving(key).is_none_or(|it| it.marks().log_end.0 == 0) {
        return;
    }
    broker.stop(Crash::Kill);
    let (disk, dir) = (
        broker.machine.drive.mount(),
        Path::new(ROOT).join(directory_name(key)),
    );
    executor.block_on(disk.remove(&dir)).expect("a sound drive");
    broker.start();
    executor.run_for(Duration::from_secs(5));
    let node = broker.node.as_ref().expect("it runs");
    assert_eq!(node.phase.get(), Phase::Ready);
    assert!(
        node.serving(key).is_none(),
        "a lost partition is taken for a new one"
    );
    note("refused to serve a lost partition".into());
}
