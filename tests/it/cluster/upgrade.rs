//! A rolling upgrade from the previous release, whose binary `WHITTLE_PREVIOUS` names.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use kafka_protocol::ResponseError;
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Offset, TopicPartitionList};

use super::ALL;
use crate::harness::{Broker, Cluster, PATIENCE, Record, Topic, eventually, numbered};
use crate::quotas::{WIRE, set_quota};

const LEVEL: &str = "whittle_format_level";
const LATEST: f64 = 2.0;

struct Previous(OsString);

impl Previous {
    fn find() -> Option<Self> {
        let binary = std::env::var_os("WHITTLE_PREVIOUS").filter(|path| !path.is_empty());
        if binary.is_none() {
            // Unlike `eprintln!`, this is shown for a test that passes.
            let note = "skipped an upgrade test: WHITTLE_PREVIOUS names no earlier whittle binary";
            writeln!(std::io::stderr(), "{note}").ok();
        }
        binary.map(Self)
    }

    fn command(&self, broker: &Broker) -> Command {
        let mut command = Command::new(&self.0);
        command.args(broker.command().get_args());
        command
    }

    fn assert_refuses_directory(&self, broker: &Broker) {
        let output = self.command(broker).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains("run a newer one"), "{said}");
    }
}

/// Clients that go on through the whole upgrade, a round at a time.
struct Load {
    config: ClientConfig,
    rounds: AtomicUsize,
    is_over: AtomicBool,
}

impl Load {
    fn topic(&self, name: &str) -> Topic {
        Topic::on(self.config.clone(), name)
    }

    fn producer(&self, settings: &[(&str, &str)]) -> BaseProducer {
        let mut config = self.config.clone();
        config.extend(settings.iter().map(|&(k, v)| (k.into(), v.into())));
        config.create().unwrap()
    }

    fn consumer(&self) -> BaseConsumer {
        self.config.clone().set("group.id", "g").create().unwrap()
    }

    fn run(&self) {
        let (plain, consumer) = (self.producer(&[]), self.consumer());
        let writer = self.producer(&[
            ("transactional.id", "x"),
            ("transaction.timeout.ms", "300000"),
        ]);
        retry(|| writer.init_transactions(PATIENCE));
        for round in (0..5_000).take_while(|_| !self.is_over.load(Ordering::Relaxed)) {
            let record = Record::new(&(round % 3).to_string(), &round.to_string());
            let marked = record.clone().header("whittle.purge.key.keep", "2");
            let record = [record];
            self.topic("plain").send_through(&plain, &record);
            self.topic("ruled").send_through(&plain, &record);
            self.topic("marked").send_through(&plain, &[marked]);

            writer.begin_transaction().unwrap();
            self.topic("ledger").send_through(&writer, &record);
            let (offsets, group) = (position(round + 1), consumer.group_metadata().unwrap());
            retry(|| writer.send_offsets_to_transaction(&offsets, &group, PATIENCE));
            match is_aborted(round) {
                true => retry(|| writer.abort_transaction(PATIENCE)),
                false => retry(|| writer.commit_transaction(PATIENCE)),
            }
            self.rounds.store(round + 1, Ordering::Relaxed);
        }
    }

    fn await_progress(&self) {
        let goal = self.rounds.load(Ordering::Relaxed) + 4;
        eventually("the clients go on", || {
            self.rounds.load(Ordering::Relaxed) >= goal
        });
    }

    fn check(&self) {
        let rounds = 0..self.rounds.load(Ordering::Relaxed);
        let read = |name| {
            let values = self.topic(name).values().into_iter();
            Vec::from_iter(values.map(|value| value.parse::<usize>().unwrap()))
        };
        assert_eq!(read("plain"), Vec::from_iter(rounds.clone()));
        assert_eq!(read("ruled"), Vec::from_iter(rounds.end - 3..rounds.end));
        assert_eq!(read("marked"), Vec::from_iter(rounds.end - 6..rounds.end));
        let committed = Vec::from_iter(rounds.filter(|round| !is_aborted(*round)));
        assert_eq!(read("ledger"), committed);
        let stored = self.consumer().committed_offsets(position(0), PATIENCE);
        let expected = position(committed.last().unwrap() + 1);
        assert_eq!(stored.unwrap().to_topic_map(), expected.to_topic_map());
    }
}

fn is_aborted(round: usize) -> bool {
    round % 4 == 1
}

fn position(offset: usize) -> TopicPartitionList {
    let mut offsets = TopicPartitionList::new();
    let added = offsets.add_partition_offset("plain", 0, Offset::Offset(offset as i64));
    added.map(|()| offsets).unwrap()
}

fn retry(step: impl Fn() -> KafkaResult<()>) {
    eventually("a step of a transaction is taken", || match step() {
        Err(KafkaError::Transaction(error)) if error.is_retriable() => false,
        outcome => outcome.map(|()| true).unwrap(),
    });
}

/// Stops the clients, also when a check fails.
struct Ending<'a>(&'a Load);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
    }
}

fn format_of(broker: &Broker) -> f64 {
    let identity = fs::read_to_string(broker.data_dir().join("identity")).unwrap();
    let first_line = identity.lines().next().unwrap();
    first_line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_cluster_is_upgraded_under_load_and_its_level_rises_after_the_last_node() {
    let Some(previous) = Previous::find() else {
        return;
    };
    let mut cluster = Cluster::of(ALL.iter().map(|_| Broker::new(&[])));
    for node in cluster.nodes.values_mut() {
        node.spawn(previous.command(node));
    }
    cluster.nodes.values_mut().for_each(Broker::await_ready);
    for name in ["plain", "marked", "ledger"] {
        cluster.topic(name, 1, &[]);
    }
    cluster.topic("ruled", 1, &[("whittle.keep", "1")]);
    let load = Load {
        config: cluster.client_config(),
        rounds: AtomicUsize::new(0),
        is_over: AtomicBool::new(false),
    };
    std::thread::scope(|scope| {
        let _ending = Ending(&load);
        scope.spawn(|| load.run());
        load.await_progress();
        // Node 1 goes back once. By the time that node 3 is new, every node has been.
        let steps = [(1, true), (2, true), (1, false), (3, true), (1, true)];
        let mut is_new = BTreeMap::new();
        for (id, goes_up) in steps {
            for (id, node) in &cluster.nodes {
                assert_eq!(format_of(node), 1.0);
                if is_new.get(id) == Some(&true) {
                    assert_eq!(node.metric(LEVEL, ""), 1.0);
                    let early = set_quota(node, WIRE, "producer_byte_rate", Some(1.0));
                    assert_eq!(early, Err(ResponseError::UnsupportedVersion));
                }
            }
            for name in ["plain", "__consumer_offsets", "__transaction_state"] {
                cluster.in_sync(name, ALL);
            }
            let node = cluster.node(id);
            assert!(node.stop().success());
            node.launch(match goes_up {
                true => node.command(),
                false => previous.command(node),
            });
            is_new.insert(id, goes_up);
            load.await_progress();
        }
        eventually("the level rises", || {
            let mut nodes = cluster.nodes.values();
            nodes.all(|node| node.metric(LEVEL, "") == LATEST)
        });
        load.await_progress();
    });
    load.check();

    let node = cluster.node(3);
    node.kill();
    previous.assert_refuses_directory(node);
    fs::remove_dir_all(node.data_dir()).unwrap();
    node.spawn(previous.command(node));
    eventually("both sides say why it cannot join", || {
        let says = |id, words| cluster.nodes[&id].log().contains(words);
        says(3, "upgrade the older one") && says(1, "needs level 2; upgrade it")
    });
    cluster.node(3).restart();
    assert_eq!(format_of(cluster.node(3)), LATEST);
}

#[test]
fn a_single_node_is_upgraded_as_it_starts() {
    let Some(previous) = Previous::find() else {
        return;
    };
    let mut broker = Broker::new(&[]);
    broker.launch(previous.command(&broker));
    let topic = broker.topic("t", 1, &[]);
    topic.send(&numbered(3)).unwrap();
    broker.restart();
    assert_eq!(broker.metric(LEVEL, ""), LATEST);
    assert_eq!(topic.read().len(), 3);
    broker.kill();
    previous.assert_refuses_directory(&broker);
}

#[test]
fn a_new_cluster_serves_at_the_latest_level() {
    for node in Cluster::start().nodes.values() {
        assert_eq!([node.metric(LEVEL, ""), format_of(node)], [LATEST; 2]);
    }
}
