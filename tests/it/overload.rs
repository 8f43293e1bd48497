//! Clients that take more than their share get back pressure or a refusal. The process stays within
//! its memory, and the other clients are served.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::thread;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse, MetadataRequest, ProduceRequest};

use crate::harness::{
    Broker, RawBatch, Wire, eventually, fetch_request, name, produce_request, values_in,
};

const MIB: usize = 1 << 20;
/// A request may be a fifth of this.
const MEMORY: usize = 200 * MIB;

/// No timeout comes to its help. It has the topics `t` and `healthy`.
fn small_broker() -> Broker {
    let broker = Broker::start_with(&["--memory", "200MiB", "--stall-timeout", "1h"]);
    broker.topic("t", 4, &[("max.message.bytes", "100000000")]);
    broker.topic("healthy", 1, &[]);
    broker
}

fn batch_of(bytes: usize) -> Bytes {
    RawBatch::of(&[vec![b'x'; bytes]]).seal()
}

fn error_of(wire: &mut Wire) -> i16 {
    wire.receive::<ProduceRequest>(9).responses[0].partition_responses[0].error_code
}

/// A new client on each shard writes and reads batches of each size.
fn assert_healthy(broker: &Broker) {
    for mut wire in [broker.connect(), broker.connect()] {
        for bytes in [10, 20_000, 500_000] {
            assert_eq!(wire.describe("healthy").error_code, 0);
            let offset = wire.produce("healthy", batch_of(bytes)).base_offset;
            assert_eq!(values_in(&wire.fetch("healthy", offset).records).len(), 1);
        }
    }
    let peak = broker.peak_memory();
    eprintln!("the peak was {} MiB", peak / MIB);
    assert!(peak < MEMORY, "the peak was {} MiB", peak / MIB);
}

fn at_once(clients: usize, client: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        for n in 0..clients {
            let client = &client;
            scope.spawn(move || client(n));
        }
    });
}

/// Sets the soft limit on open files, and the hard one too if `limit` is given.
fn set_open_files(limit: Option<u64>) -> std::io::Result<()> {
    let mut limits = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    let failed = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits);
        limits.rlim_max = limit.unwrap_or(limits.rlim_max);
        limits.rlim_cur = limits.rlim_max;
        libc::setrlimit(libc::RLIMIT_NOFILE, &limits) != 0
    };
    match failed {
        true => Err(std::io::Error::last_os_error()),
        false => Ok(()),
    }
}

#[test]
fn five_thousand_waiting_consumers_all_get_a_record() {
    set_open_files(None).unwrap();
    let broker = small_broker();

    let request = fetch_request("t", &[(0, 0), (1, 0)]).with_min_bytes(1);
    let request = request.with_max_wait_ms(i32::MAX);
    let mut consumers = Vec::from_iter((0..5000).map(|_| broker.connect()));
    consumers
        .iter_mut()
        .for_each(|wire| wire.send(12, &request));
    assert_healthy(&broker);
    assert!(broker.metric("whittle_connections", "") >= 5000.0);

    broker.connect().produce("t", batch_of(10_000));
    for wire in &mut consumers {
        let count = |r: FetchResponse| values_in(&r.responses[0].partitions[0].records).len();
        // One that found no room to wait was sent away empty, and asks again.
        if count(wire.receive::<FetchRequest>(12)) == 0 {
            assert_eq!(count(wire.call(12, &request)), 1);
        }
    }
    assert_healthy(&broker);
}

#[test]
fn producers_that_outrun_the_disk_are_held_back() {
    let (broker, batch) = (small_broker(), batch_of(MIB / 2));
    at_once(17, |n| {
        if n == 16 {
            return assert_healthy(&broker);
        }
        let (mut wire, request) = (
            broker.connect(),
            produce_request("t", n as i32 % 4, batch.clone()),
        );
        (0..50).for_each(|_| wire.send(9, &request));
        (0..50).for_each(|_| assert_eq!(error_of(&mut wire), 0));
    });
    assert_healthy(&broker);
}

#[test]
fn the_largest_requests_take_turns() {
    let broker = small_broker();
    let mut request = produce_request("t", 0, batch_of(MIB - 200));
    let partitions = &mut request.topic_data[0].partition_data;
    *partitions = Vec::from_iter((0..40).map(|n| partitions[0].clone().with_index(n % 4)));
    at_once(9, |n| {
        if n == 8 {
            return assert_healthy(&broker);
        }
        let mut wire = broker.connect();
        wire.send(9, &request);
        assert_eq!(error_of(&mut wire), 0);
    });
    assert_healthy(&broker);
}

#[test]
fn batches_that_inflate_far_take_turns_and_those_that_inflate_too_far_are_refused() {
    let broker = small_broker();
    let [large, too_large] = [35 * MIB, 41 * MIB].map(|bytes| {
        let mut batch = RawBatch::of(&[vec![0; bytes]]);
        batch.records = zstd::encode_all(&batch.records[..], 1).unwrap();
        batch.attributes = 4;
        batch.seal()
    });
    at_once(8, |_| {
        let mut wire = broker.connect();
        let codes = [&large, &too_large].map(|batch| wire.produce("t", batch.clone()).error_code);
        assert_eq!(codes, [0, ResponseError::MessageTooLarge.code()]);
    });
    assert_healthy(&broker);
}

#[test]
fn consumers_that_never_read_give_way() {
    let (broker, batch) = (small_broker(), batch_of(MIB / 4));
    let mut producer = broker.connect();
    (0..200).for_each(|_| drop(producer.produce("t", batch.clone())));
    let deaf = (0..100).map(|n| {
        let mut wire = broker.connect();
        for _ in 0..20 {
            wire.send(12, &fetch_request("t", &[(0, n)]));
        }
        wire
    });
    let _deaf: Vec<_> = deaf.collect();
    let evicted = || broker.metric("whittle_connections_closed_total", "evicted");
    eventually("some are closed", || evicted() > 0.0);
    assert_healthy(&broker);
}

#[test]
fn requests_that_stop_halfway_give_way() {
    set_open_files(None).unwrap();
    let broker = small_broker();
    let mut stalled = Vec::new();
    for (count, bytes) in [(100, 60_000), (30, MIB), (4, 39 * MIB)] {
        let frame = broker
            .connect()
            .frame(9, &produce_request("t", 0, batch_of(bytes)));
        for sent in [3, 8, 30_000] {
            for _ in 0..count {
                let mut wire = broker.connect();
                wire.stream.write_all(&frame[..sent]).unwrap();
                stalled.push(wire);
            }
        }
    }
    assert_healthy(&broker);
    assert_eq!(
        broker
            .connect()
            .produce("t", batch_of(10 * MIB))
            .base_offset,
        0
    );
    assert!(
        broker
            .log()
            .contains("while other clients waited for memory")
    );
}

#[test]
fn requests_that_are_far_larger_decoded_take_turns() {
    let broker = small_broker();
    let topic = |n: i32| MetadataRequestTopic::default().with_name(Some(name(&n.to_string())));
    let request = MetadataRequest::default()
        .with_topics(Some((0..40_000).map(topic).collect()))
        .with_allow_auto_topic_creation(false);
    at_once(16, |_| {
        assert_eq!(broker.connect().call(4, &request).topics.len(), 40_000);
    });
    assert_healthy(&broker);
}

#[test]
fn idle_and_stalled_connections_are_closed_but_not_one_that_waits() {
    let broker = Broker::start_with(&["--idle-timeout", "2s", "--stall-timeout", "1s"]);
    broker.topic("t", 2, &[]);
    let frame = broker
        .connect()
        .frame(9, &produce_request("t", 0, batch_of(MIB / 2)));
    broker.connect().produce("t", batch_of(MIB / 2));
    let [mut waiting, mut deaf] = [(); 2].map(|()| broker.connect());
    let wait = fetch_request("t", &[(1, 0)]).with_min_bytes(1);
    waiting.send(12, &wait.with_max_wait_ms(i32::MAX));
    (0..200).for_each(|_| deaf.send(12, &fetch_request("t", &[(0, 0)])));
    let silent = [0, 2, 100, 10_000].map(|sent| {
        let mut wire = broker.connect();
        wire.stream.write_all(&frame[..sent]).unwrap();
        wire
    });
    assert!(silent.into_iter().all(|mut wire| wire.is_closed()));
    let closed = |reason| broker.metric("whittle_connections_closed_total", reason);
    eventually("all are counted", || {
        (closed("idle"), closed("stalled")) == (1.0, 4.0)
    });

    broker
        .connect()
        .call(9, &produce_request("t", 1, batch_of(1)));
    let response = waiting.receive::<FetchRequest>(12);
    assert_eq!(response.responses[0].partitions[0].high_watermark, 1);
}

#[test]
fn a_connection_or_a_request_over_its_limit_is_refused_at_once() {
    let broker = Broker::start_with(&["--max-connections", "2", "--max-request-size", "1MiB"]);
    let [mut first, _second, mut third] = [(); 3].map(|()| broker.connect());
    assert!(third.is_closed());
    first
        .stream
        .write_all(&(MIB as u32 + 1).to_be_bytes())
        .unwrap();
    assert!(first.is_closed());
    eventually("there is room again", || {
        broker.metric("whittle_connections", "") == 1.0
    });
    assert_eq!(broker.connect().create_topic("t", 1, &[]).error_code, 0);
    for cause in ["its limit of 2 connections", "to the limit of 1048576"] {
        assert!(broker.log().contains(cause), "{cause}");
    }
}

#[test]
fn running_out_of_file_descriptors_is_survived() {
    let mut broker = Broker::new(&[]);
    let mut command = broker.command();
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.pre_exec(|| set_open_files(Some(100))) };
    broker.launch(command);
    let mut wire = broker.connect();
    wire.create_topic("t", 40, &[]);
    let mut produce = |partition| {
        wire.send(9, &produce_request("t", partition, batch_of(1)));
        error_of(&mut wire)
    };
    let admin = |_| std::net::TcpStream::connect(("127.0.0.1", broker.admin_port)).unwrap();
    let hogs = Vec::from_iter((0..60).map(admin));
    let open_files = || {
        std::fs::read_dir(format!("/proc/{}/fd", broker.pid()))
            .unwrap()
            .count()
    };
    eventually("they are accepted", || open_files() > 70);
    let hogs = (hogs, Vec::from_iter((0..45).map(|_| broker.connect())));
    eventually("none is left", || {
        broker.log().contains("cannot accept a connection")
    });
    let codes = Vec::from_iter((0..40).map(&mut produce));
    let refused = ResponseError::KafkaStorageError.code();
    assert!(codes.contains(&refused) && codes.iter().all(|code| [0, refused].contains(code)));

    drop(hogs);
    for partition in 0..40 {
        eventually("the partition takes records again", || {
            produce(partition) == 0
        });
    }
    assert_eq!(broker.connect().fetch("t", 0).error_code, 0);
}
