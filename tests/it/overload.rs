//! Clients that take more than their share get back pressure or a refusal. The process stays within
//! its memory, and the other clients are served.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ApiVersionsRequest, DeleteTopicsRequest, DescribeLogDirsRequest, FetchRequest, FetchResponse,
    MetadataRequest, ProduceRequest, ProduceResponse,
};
use kafka_protocol::protocol::Decodable;

use crate::harness::{
    Broker, RawBatch, Wire, eventually, fetch_request, name, produce_request, values_in,
};

const MIB: usize = 1 << 20;

/// A request may be 40 MiB.
fn small_broker() -> Broker {
    broker_with_memory("200MiB")
}

/// No timeout comes to its help. It has the topics `t` and `healthy`.
fn broker_with_memory(memory: &str) -> Broker {
    let broker = Broker::start_with(&["--memory", memory, "--stall-timeout", "1h"]);
    broker.topic("t", 4, &[]);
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
    let start = Instant::now();
    for mut wire in [broker.connect(), broker.connect()] {
        for bytes in [10, 20_000, 100_000] {
            assert_eq!(wire.describe("healthy").error_code, 0);
            let offset = wire.produce("healthy", batch_of(bytes)).base_offset;
            assert_eq!(values_in(&wire.fetch("healthy", offset).records).len(), 1);
        }
    }
    let (peak, took) = (broker.peak_memory() / MIB, start.elapsed());
    let limit = broker.metric("whittle_memory_limit_bytes", "") as usize / MIB;
    eprintln!("served in {took:.1?}, with a peak so far of {peak} of {limit} MiB");
    assert!(peak < limit);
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

/// Connections that each wait for a record of `t`.
fn waiting_consumers(broker: &Broker, count: usize) -> (Vec<Wire>, FetchRequest) {
    set_open_files(None).unwrap();
    let request = fetch_request("t", &[(2, 0), (3, 0)]).with_min_bytes(1);
    let request = request.with_max_wait_ms(i32::MAX);
    let mut consumers = Vec::from_iter((0..count).map(|_| broker.connect()));
    consumers
        .iter_mut()
        .for_each(|wire| wire.send(12, &request));
    (consumers, request)
}

/// Sends 25 MiB without waiting for an answer.
fn hasty_producer(broker: &Broker, n: usize) {
    let request = produce_request("t", n as i32 % 2, batch_of(MIB / 2));
    send_until_stored(broker, &request, 50);
}

/// Sends a request of nearly this many MiB.
fn huge_producer(broker: &Broker, mebibytes: i32) {
    let mut request = produce_request("t", 0, batch_of(MIB - 200));
    let partitions = &mut request.topic_data[0].partition_data;
    *partitions = Vec::from_iter((0..mebibytes).map(|n| partitions[0].clone().with_index(n % 2)));
    send_until_stored(broker, &request, 1);
}

/// On a busy machine a thread can pause long enough to be evicted. It then does as a client would.
fn send_until_stored(broker: &Broker, request: &ProduceRequest, times: usize) {
    let attempt = || {
        let mut wire = broker.connect();
        for _ in 0..times {
            let frame = wire.frame(9, request);
            wire.stream.write_all(&frame)?;
        }
        for _ in 0..times {
            let mut body = wire.receive_body::<ProduceRequest>(9)?;
            let response = ProduceResponse::decode(&mut body, 9).unwrap();
            let partitions = &response.responses[0].partition_responses;
            assert!(partitions.iter().all(|partition| partition.error_code == 0));
        }
        std::io::Result::Ok(())
    };
    assert!((0..10).any(|_| attempt().is_ok()));
}

/// Connections that each ask for 20 MiB and read none of it.
fn deaf_consumers(broker: &Broker, count: usize) -> Vec<Wire> {
    send_until_stored(broker, &produce_request("t", 0, batch_of(MIB / 4)), 200);
    let deaf = |n| {
        let mut wire = broker.connect();
        let request = fetch_request("t", &[(0, n as i64 % 190)]);
        let frames = Vec::from_iter((0..20).flat_map(|_| wire.frame(12, &request)));
        wire.stream.write_all(&frames).unwrap();
        wire
    };
    (0..count).map(deaf).collect()
}

/// Connections that stop in a request's size, in its header, and in its body, for each budget.
fn stalled_producers(broker: &Broker, count: usize) -> Vec<Wire> {
    set_open_files(None).unwrap();
    let mut stalled = Vec::new();
    for (count, bytes) in [(count, 60_000), (count, MIB), (count / 20, 39 * MIB)] {
        let request = produce_request("t", 0, batch_of(bytes));
        let frame = broker.connect().frame(9, &request);
        for sent in [3, 8].into_iter().chain(std::iter::repeat_n(30_000, count)) {
            let mut wire = broker.connect();
            wire.stream.write_all(&frame[..sent]).unwrap();
            stalled.push(wire);
        }
    }
    stalled
}

#[test]
fn five_thousand_waiting_consumers_all_get_a_record() {
    let broker = small_broker();
    let (mut consumers, request) = waiting_consumers(&broker, 5000);
    assert_healthy(&broker);
    assert!(broker.metric("whittle_connections", "") >= 5000.0);

    broker
        .connect()
        .call(9, &produce_request("t", 2, batch_of(10_000)));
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
    let broker = small_broker();
    at_once(17, |n| match n {
        16 => assert_healthy(&broker),
        _ => hasty_producer(&broker, n),
    });
    assert_healthy(&broker);
}

#[test]
fn the_largest_requests_take_turns() {
    let broker = small_broker();
    at_once(9, |n| match n {
        8 => assert_healthy(&broker),
        _ => huge_producer(&broker, 40),
    });
    assert_healthy(&broker);
}

#[test]
fn every_kind_of_overload_at_once_stays_within_the_memory() {
    let broker = broker_with_memory("512MiB");
    let _waiting = waiting_consumers(&broker, 4000);
    let _deaf = deaf_consumers(&broker, 100);
    let _stalled = stalled_producers(&broker, 400);
    at_once(13, |n| match n {
        0..8 => hasty_producer(&broker, n),
        8..12 => huge_producer(&broker, 100),
        _ => assert_healthy(&broker),
    });
    assert_healthy(&broker);
}

#[test]
fn batches_that_inflate_far_take_turns_and_those_that_inflate_too_far_are_refused() {
    let broker = small_broker();
    let [large, too_large] = [35 * MIB, 41 * MIB].map(|bytes| {
        let mut batch = RawBatch::of(&vec![vec![0; MIB]; bytes / MIB]);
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
    let broker = small_broker();
    let _deaf = deaf_consumers(&broker, 200);
    let evicted = || broker.metric("whittle_connections_closed_total", "evicted");
    eventually("some are closed", || evicted() > 0.0);
    assert_healthy(&broker);
}

#[test]
fn consumers_that_read_slowly_leave_room_for_one_that_reads_fast() {
    let broker = Broker::start_with(&["--memory", "512MiB", "--shards", "1"]);
    let _topics = [broker.topic("t", 2, &[]), broker.topic("healthy", 1, &[])];
    send_until_stored(&broker, &produce_request("t", 0, batch_of(MIB / 2)), 40);
    let mut fast = broker.connect();
    fast.produce("healthy", batch_of(1000));
    let mut backlog = fetch_request("t", &[(0, 0)]);
    backlog.topics[0].partitions[0].partition_max_bytes = 50 << 20;
    let (done, finished) = (AtomicBool::new(false), AtomicBool::new(false));
    let held = || broker.metric("whittle_network_memory_bytes", "fetched");
    let limit = broker.metric("whittle_network_memory_limit_bytes", "fetched");
    at_once(13, |n| {
        if n == 0 {
            eventually("the slow ones hold memory", || held() > limit / 4.0);
            for _ in 0..20 {
                assert_eq!(
                    values_in(&broker.connect().fetch("healthy", 0).records).len(),
                    1
                );
                assert!(held() < limit);
            }
            return done.store(true, Ordering::Relaxed);
        }
        // It asks again before it has read, so that the kernel's buffers fill.
        let mut slow = broker.connect();
        (0..20).for_each(|_| slow.send(12, &backlog));
        let mut read = 0;
        while !done.load(Ordering::Relaxed) && read < 4 * MIB {
            read += slow
                .stream
                .read(&mut [0; 8 << 10])
                .unwrap_or(0)
                .max(4 << 10);
            thread::sleep(Duration::from_millis(30));
        }
        finished.fetch_or(read >= 4 * MIB, Ordering::Relaxed);
    });
    assert!(
        !finished.into_inner(),
        "it had to wait for a slow one to finish"
    );
}

#[test]
fn others_are_served_while_a_request_for_very_many_things_is_answered() {
    let broker = Broker::start_with(&["--shards", "1"]);
    let names = Vec::from_iter((0..200_000).map(|n| name(&n.to_string())));
    let (mut bulk, mut other) = (broker.connect(), broker.connect());
    let done = AtomicBool::new(false);
    let mut served = 0;
    thread::scope(|scope| {
        bulk.send(5, &DeleteTopicsRequest::default().with_topic_names(names));
        let is_decoded = || broker.metric("whittle_network_memory_bytes", "decoded") > 0.0;
        scope.spawn(|| {
            assert_eq!(
                bulk.receive::<DeleteTopicsRequest>(5).responses.len(),
                200_000
            );
            done.store(true, Ordering::Relaxed);
        });
        // That budget is held from the start of the work to its end.
        while !done.load(Ordering::Relaxed) {
            assert_eq!(other.call(0, &ApiVersionsRequest::default()).error_code, 0);
            served += usize::from(is_decoded());
        }
    });
    assert!(served >= 3);
}

#[test]
fn requests_that_stop_halfway_give_way() {
    let broker = small_broker();
    let _stalled = stalled_producers(&broker, 1000);
    assert_healthy(&broker);
    huge_producer(&broker, 10);
    assert!(
        broker
            .log()
            .contains("while other clients waited for memory")
    );
}

#[test]
fn small_requests_for_large_answers_take_turns() {
    let broker = small_broker();
    broker.topic("wide", 2000, &[]);
    let request = DescribeLogDirsRequest::default().with_topics(None);
    let mut clients = Vec::from_iter((0..400).map(|_| broker.connect()));
    clients.iter_mut().for_each(|wire| wire.send(4, &request));
    for wire in &mut clients {
        assert!(
            wire.receive_body::<DescribeLogDirsRequest>(4)
                .unwrap()
                .len()
                > 40_000
        );
    }
    assert_healthy(&broker);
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
