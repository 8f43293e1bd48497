//! Nodes with sound disks on a sound network, to which a test does one thing after another.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;

use super::stalling::{Gates, StallingDisk};
use crate::model::{ApiError, Codec, FormatLevel, NodeId, Offset, Producer, TopicConfig};
use crate::partition::{
    BatchValidator, FetchQuery, Partition, PartitionSpec, Partitions, Prepared, Resources, prepare,
};
use crate::record::{BatchBuilder, BatchLimits, MAX_INFLATED_BYTES};
use crate::replication::{Assignment, Envelope, Leadership, Replication, Transport};
use crate::runtime::{Report, Scheduler};
use crate::testing::simulation::machine::{ROOT, spec};
use crate::testing::simulation::{Drive, Executor, Process, World, wire};

pub const RESERVE_BYTES: u64 = 1 << 20;
const LATENCY: Duration = Duration::from_micros(300);
const GLANCE: Duration = Duration::from_millis(20);

/// Is shown each envelope with its sender and its receiver, and says whether it arrives.
type Filter = Box<dyn FnMut(usize, usize, &Envelope) -> bool>;

#[derive(Default)]
struct Wires {
    listeners: RefCell<BTreeMap<usize, Rc<Partitions>>>,
    filter: RefCell<Option<Filter>>,
}

struct Port(Rc<Executor>, Rc<Wires>, usize);

impl Transport for Port {
    fn send(&self, to: NodeId, _slot: u64, envelope: Envelope) -> bool {
        let (wires, from, to) = (self.1.clone(), self.2, to.0 as usize);
        let mut filter = self.1.filter.borrow_mut();
        if filter.as_mut().is_none_or(|it| it(from, to, &envelope)) {
            self.0.after(LATENCY, move || {
                let listener = wires.listeners.borrow().get(&to).cloned();
                if let Some(partitions) = listener {
                    partitions.receive(NodeId(from as i32), envelope);
                }
            });
        }
        self.1.listeners.borrow().contains_key(&to)
    }
}

pub struct Running {
    pub process: Rc<Process>,
    pub partitions: Rc<Partitions>,
    pub host: Rc<Replication>,
}

pub struct Node {
    pub drive: Rc<Drive>,
    pub gates: Rc<Gates>,
    running: Option<Running>,
}

/// Nodes and partitions are both numbered from 0.
pub struct Stage {
    pub nodes: Vec<Node>,
    pub placed: Vec<(PartitionSpec, Assignment)>,
    catch_up_rate: u64,
    format_level: FormatLevel,
    wires: Rc<Wires>,
    pub world: World,
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn ids(nodes: &[usize]) -> Vec<NodeId> {
    nodes.iter().map(|&node| NodeId(node as i32)).collect()
}

impl Stage {
    /// Each node has a replica of partition 0, and node 0 leads it.
    pub fn with(nodes: usize, config: &[(&str, &str)]) -> Self {
        let mut stage = Self::empty(nodes, 100 << 20);
        stage.create(&Vec::from_iter(0..nodes), config);
        stage.settle();
        stage
    }

    /// As [`Self::with`], at the latest format level.
    pub fn seeded(seed: u64, nodes: usize, config: &[(&str, &str)]) -> Self {
        let mut stage = Self::in_world(World::new(seed), nodes, 100 << 20, FormatLevel::LATEST);
        stage.create(&Vec::from_iter(0..nodes), config);
        stage.settle();
        stage
    }

    pub fn empty(nodes: usize, catch_up_rate: u64) -> Self {
        Self::in_world(World::new(0), nodes, catch_up_rate, FormatLevel::FIRST)
    }

    fn in_world(world: World, nodes: usize, catch_up_rate: u64, format_level: FormatLevel) -> Self {
        let mut stage = Self {
            nodes: Vec::new(),
            placed: Vec::new(),
            catch_up_rate,
            format_level,
            wires: Rc::default(),
            world,
        };
        for node in 0..nodes {
            stage.nodes.push(stage.new_node());
            stage.start(node);
        }
        stage
    }

    fn new_node(&self) -> Node {
        let drive = Drive::new(&self.world);
        let disk = drive.mount();
        self.world.block_on(async {
            disk.create_dir(Path::new(ROOT)).await.unwrap();
            for parent in Path::new(ROOT).ancestors().skip(1) {
                disk.sync_dir(parent).await.unwrap();
            }
        });
        Node {
            drive,
            gates: Rc::default(),
            running: None,
        }
    }

    pub fn create(&mut self, replicas: &[usize], settings: &[(&str, &str)]) {
        let mut config = TopicConfig::new();
        for (name, value) in settings {
            config.set(name, value).unwrap();
        }
        let config = config.resolve(&TopicConfig::new()).unwrap();
        let assignment = Assignment {
            slot: 0,
            replicas: ids(replicas),
            founders: ids(replicas),
            version: 1,
            may_found: false,
        };
        let number = self.placed.len();
        self.placed.push((spec(number as u64, config), assignment));
        (replicas.iter()).for_each(|&node| self.open(node, number, true));
    }

    /// Tells every running node, so that each keeps a replica until it is removed.
    pub fn reassign(&mut self, replicas: &[usize]) {
        let assignment = &mut self.placed[0].1;
        (assignment.replicas, assignment.version) = (ids(replicas), assignment.version + 1);
        self.running().for_each(|node| self.open(node, 0, false));
    }

    pub fn open(&self, node: usize, number: usize, may_found: bool) {
        let (spec, mut assignment) = self.placed[number].clone();
        assignment.may_found = may_found;
        let running = self.on(node);
        let (partitions, host) = (running.partitions.clone(), running.host.clone());
        let open = async move { partitions.open_replica(spec, &host, assignment).await };
        running.process.spawn(Box::pin(open));
    }

    pub fn start(&mut self, node: usize) {
        let (process, machine) = (Process::start(&self.world), &mut self.nodes[node]);
        let partitions = Partitions::start(Resources {
            scheduler: process.clone(),
            disk: Rc::new(StallingDisk(machine.drive.mount(), machine.gates.clone())),
            root: ROOT.into(),
            cache_bytes: 0,
            key_bytes: 16 << 20,
            min_free_bytes: RESERVE_BYTES,
            max_producers: 1_000,
        });
        partitions.raise_format_level(self.format_level);
        let port = Rc::new(Port(Rc::clone(&self.world), self.wires.clone(), node));
        let id = NodeId(node as i32);
        let host = Replication::start(id, process.clone(), port, self.catch_up_rate);
        (self.wires.listeners.borrow_mut()).insert(node, partitions.clone());
        machine.running = Some(Running {
            process,
            partitions,
            host,
        });
        let is_held = |&number: &usize| self.placed[number].1.replicas.contains(&id);
        let held = (0..self.placed.len()).filter(is_held);
        held.for_each(|number| self.open(node, number, false));
    }

    pub fn cut_power(&mut self, node: usize) {
        self.wires.listeners.borrow_mut().remove(&node);
        self.nodes[node].drive.cut_power();
        if let Some(running) = self.nodes[node].running.take() {
            running.process.kill();
        }
    }

    /// As on SIGTERM, but without a handover.
    pub fn stop(&mut self, node: usize) {
        self.world.block_on(self.on(node).partitions.close());
        self.cut_power(node);
    }

    /// Leaves the node running on an empty disk.
    pub fn wipe(&mut self, node: usize) {
        self.cut_power(node);
        self.nodes[node] = self.new_node();
        self.start(node);
    }

    pub fn on(&self, node: usize) -> &Running {
        self.nodes[node].running.as_ref().expect("a running node")
    }

    pub fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].running.is_some())
    }

    pub fn filter(&self, filter: impl FnMut(usize, usize, &Envelope) -> bool + 'static) {
        self.wires.filter.replace(Some(Box::new(filter)));
    }

    pub fn heal(&self) {
        self.wires.filter.take();
    }

    pub fn replica(&self, node: usize, number: usize) -> Result<Rc<Partition>, ApiError> {
        Ok(self.on(node).partitions.get(self.placed[number].0.key)?)
    }

    /// The node that serves the partition.
    pub fn leader_of(&self, number: usize) -> Option<usize> {
        let serves = |partition: Rc<Partition>| partition.leader_epoch().is_ok();
        (self.running()).find(|&node| self.replica(node, number).is_ok_and(serves))
    }

    pub fn leader(&self) -> Option<usize> {
        self.leader_of(0)
    }

    pub fn leadership(&self, number: usize) -> Option<Leadership> {
        let mut all = self
            .on(self.leader_of(number)?)
            .host
            .leaderships()
            .into_iter();
        all.find_map(|(key, lead)| (key == self.placed[number].0.key).then_some(lead))
    }

    /// Has the leader of partition 0 hand over. Says whether that has begun.
    pub fn elect(&self, node: usize) -> bool {
        let host = &self.on(self.leader().expect("a leader")).host;
        host.elect(self.placed[0].0.key, NodeId(node as i32))
    }

    pub fn in_sync(&self, number: usize) -> usize {
        self.leadership(number).map_or(0, |lead| lead.in_sync.len())
    }

    /// Whether each partition has all its replicas in sync, and the first in the lead.
    pub fn is_settled(&self) -> bool {
        self.placed.iter().enumerate().all(|(number, (_, it))| {
            self.leader_of(number) == Some(it.replicas[0].0 as usize)
                && self.in_sync(number) == it.replicas.len()
        })
    }

    #[track_caller]
    pub fn settle(&self) {
        // A leader goes on reporting a replica as in sync until it has missed it.
        self.wait(secs(3));
        self.within(secs(60), "all is settled", Self::is_settled);
    }

    pub fn wait(&self, time: Duration) {
        self.world.run_for(time);
    }

    #[track_caller]
    pub fn within(&self, limit: Duration, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        let deadline = self.world.now() + limit;
        while !holds(self) {
            assert!(self.world.now() < deadline, "not within {limit:?}: {what}");
            self.wait(GLANCE);
        }
    }

    #[track_caller]
    pub fn throughout(&self, time: Duration, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        let end = self.world.now() + time;
        while self.world.now() < end {
            assert!(holds(self), "not at {:?}: {what}", self.world.now());
            self.wait(GLANCE);
        }
    }

    pub fn led(&self, number: usize) -> Rc<Partition> {
        let leader = self.leader_of(number).expect("a leader");
        self.replica(leader, number).unwrap()
    }

    /// Sequences one record at once.
    pub fn send(
        &self,
        number: usize,
        key: &str,
        value: impl Into<Vec<u8>>,
    ) -> impl Future<Output = Result<Offset, ApiError>> + 'static {
        let record = (Bytes::from(key.to_owned()), Some(value.into().into()));
        self.led(number).append(&[record], None).err_into()
    }

    /// One record of an idempotent producer, to partition 0.
    pub fn produce(&self, producer: Producer, sequence: i32) -> Result<Offset, ApiError> {
        let mut batch = BatchBuilder::new(Codec::None);
        batch.producer(producer, sequence);
        batch.push(0, None, Some(sequence.to_string().as_bytes()), &[]);
        let prepared = self.prepare(batch.finish().unwrap())?;
        let produced = self.world.block_on(self.led(0).produce(prepared, None))?;
        Ok(produced.base_offset)
    }

    /// Checks a batch for partition 0, as a connection's shard would.
    pub fn prepare(&self, batch: Bytes) -> Result<Prepared, ApiError> {
        let spec = &self.placed[0].0;
        let validator = BatchValidator {
            name: &spec.name,
            partition_count: 1,
            config: &spec.config,
            internal: false,
            may_delete: true,
            now_ms: 0,
            limits: BatchLimits::inflated(MAX_INFLATED_BYTES),
        };
        prepare(batch, &validator)
    }

    /// What the future gives within this time. One on a node that has died gives nothing.
    pub fn await_for<T>(&self, time: Duration, future: impl Future<Output = T>) -> Option<T> {
        let deadline = self.world.now() + time;
        (self.world).block_on_unless(future, || self.world.now() >= deadline)
    }

    /// The offsets that a consumer gets from the leader of partition 0, if it is served.
    pub fn fetch_offsets(&self) -> Option<Vec<usize>> {
        let partition = self.replica(self.leader()?, 0).ok()?;
        let (mut offsets, mut next) = (Vec::new(), partition.marks().log_start.0 as usize);
        loop {
            let fetch = partition.fetch(FetchQuery {
                offset: Offset(next as i64),
                max_bytes: 1 << 20,
                at_least_one: true,
                max_batch_bytes: usize::MAX,
                committed_only: true,
            });
            let fetched = self.await_for(secs(5), fetch)?.ok()?;
            let reading = wire::decode(&fetched, next, true);
            if reading.next == next {
                // A consumer is kept waiting while an expiry is overdue.
                return (next as i64 >= fetched.marks.last_stable.0).then_some(offsets);
            }
            let data = reading.records.iter().filter(|it| it.1.control.is_none());
            offsets.extend(data.map(|it| it.0).filter(|offset| *offset >= next));
            next = reading.next;
        }
    }

    /// To partition 0, each under a key of its own.
    #[track_caller]
    pub fn write(&self, values: &[&str]) {
        for value in values {
            self.world.block_on(self.send(0, value, *value)).unwrap();
        }
    }

    /// Ends all records so far. Under a short deadline they are then swept.
    pub fn delete_all(&self, number: usize) {
        let deleted = self.led(number).delete_records(None);
        self.world.block_on(deleted).unwrap();
    }

    /// What this node's replica of partition 0 has applied.
    pub fn values_on(&self, node: usize) -> Result<Vec<String>, ApiError> {
        let (partition, mut values) = (self.replica(node, 0)?, Vec::new());
        let scan = partition.scan(Offset(0), |_, record| {
            values.extend(
                record
                    .value
                    .map(|it| String::from_utf8_lossy(it).into_owned()),
            );
        });
        self.world.block_on(scan)?;
        Ok(values)
    }

    #[track_caller]
    pub fn expect_everywhere(&self, values: &[&str]) {
        self.wait(secs(1));
        for node in self.running() {
            assert_eq!(self.values_on(node).unwrap(), values, "on node {node}");
        }
    }

    /// The files of a node that hold this text, and where.
    pub fn find(&self, node: usize, text: &str) -> Vec<(PathBuf, usize)> {
        let place = |content: &[u8]| memchr::memmem::find(content, text.as_bytes());
        let files = self.nodes[node].drive.files().into_iter();
        let found = files.filter_map(|(path, content)| Some((path, place(&content)?)));
        found.collect()
    }

    pub fn metric(&self, node: usize, name: &str) -> u64 {
        let mut report = Report::default();
        self.on(node).partitions.report("0", &mut report);
        let text = report.to_string();
        let line = text.lines().find(|it| it.split('{').next() == Some(name));
        let (_, value) = line
            .and_then(|line| line.rsplit_once(' '))
            .expect("a metric");
        value.parse().unwrap()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.wires.listeners.take();
    }
}
