//! One run from start to end: its topics, its threads and its phases.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use super::Workload;
use super::audit::Findings;
use super::consumer::{Consumer, Consuming};
use super::producer::{Producer, Producing};
use super::report::{Check, Flow, Report};
use super::routes::Routes;
use super::shared::{Measure, Shared, TICK, nanos};
use crate::model::{ErrorCode, Offset};
use crate::tools::client::{Client, ClientError, Edge, NewTopic, Result};

/// The state of a run, given once a second.
pub struct Progress {
    pub elapsed: Duration,
    pub phase: &'static str,
    /// Records a second, since the last report.
    pub produced: f64,
    pub consumed: f64,
    /// Acknowledged records that a subscription has yet to get, summed over subscriptions.
    pub backlog: u64,
}

/// Runs a valid workload. Setting `interrupted` ends it early, with a report of what was done.
pub fn run(
    client: &mut Client,
    workload: &Workload,
    interrupted: &AtomicBool,
    mut progress: impl FnMut(Progress),
) -> Result<Report> {
    let run = fastrand::u32(..);
    let names: Vec<String> = (0..workload.topics)
        .map(|index| match &workload.topic {
            Some(name) if workload.topics == 1 => name.clone(),
            Some(name) => format!("{name}-{index}"),
            None => format!("whittle-bench-{run:08x}-{index}"),
        })
        .collect();
    let mut created = 0;
    let outcome = (|| {
        for name in &names {
            prepare_topic(client, workload, name)?;
            created += 1;
        }
        let by_time = workload.records.is_none() && workload.producers > 0;
        let end_ns = match by_time && workload.backlog_bytes == 0 {
            true => nanos(workload.warm_up + workload.duration),
            false => u64::MAX,
        };
        let shared = Shared {
            workload,
            topics: client.await_leaders(&names)?,
            run,
            timeout: client.settings.timeout,
            start: OnceLock::new(),
            end_ns: AtomicU64::new(end_ns),
            paused: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
            goals: OnceLock::new(),
            acknowledged: AtomicU64::new(0),
            consumed: AtomicU64::new(0),
            retries: AtomicU64::new(0),
        };
        let mut pilot = Pilot {
            shared: &shared,
            interrupted,
            progress: &mut progress,
            backlog: Backlog::Ahead,
            reported: (0, 0, 0),
        };
        measure(client, &mut pilot)
    })();
    let unreachable = matches!(outcome, Err(ClientError::Unreachable { .. }));
    if workload.topic.is_none() && !unreachable {
        let mut own = names.iter().take(created);
        let deleted = own.try_for_each(|name| client.delete_topic(name));
        return outcome.and_then(|report| deleted.map(|()| report));
    }
    outcome
}

fn prepare_topic(client: &mut Client, workload: &Workload, name: &str) -> Result<()> {
    if workload.topic.is_some() {
        match client.topic(name) {
            Err(error)
                if error.code() == Some(ErrorCode::UnknownTopicOrPartition)
                    && workload.producers > 0 => {}
            Err(error) => return Err(error),
            Ok(_) => return expect_configs(client, workload, name),
        }
    }
    client.create_topic(&NewTopic {
        name,
        partitions: Some(workload.partitions as i32),
        replication_factor: workload.replication_factor,
        configs: &workload.configs,
    })
}

/// A run never changes a topic that it did not make, since a config can end its records.
fn expect_configs(client: &mut Client, workload: &Workload, name: &str) -> Result<()> {
    let configs = client.configs(name)?;
    for (config, value) in &workload.configs {
        if configs.get(config).and_then(|entry| entry.value.as_ref()) != Some(value) {
            return Err(ClientError::Failed(format!(
                "{name:?} exists without {config}={value}; change it with `whittle topic alter`"
            )));
        }
    }
    Ok(())
}

/// Whether the broker may rightly withhold records that it acknowledged.
fn may_end_records(client: &mut Client, shared: &Shared) -> Result<bool> {
    let mut may = !shared.workload.markers.is_empty() || shared.workload.producers == 0;
    may |= shared.workload.ttl_ms.is_some();
    for topic in &shared.topics {
        may |= client.configs(&topic.name)?.iter().any(|(name, entry)| {
            let value = entry.value.as_deref().unwrap_or_default();
            match name.as_str() {
                "cleanup.policy" => value.contains("compact"),
                "whittle.keep" | "whittle.ttl" => !value.is_empty(),
                "retention.ms" | "retention.bytes" => entry.set_on_topic && value != "-1",
                _ => false,
            }
        });
    }
    Ok(may)
}

type Team<Thread, Member> = (Thread, Vec<Member>);

fn connect_producers<'a>(
    client: &Client,
    shared: &'a Shared<'a>,
) -> Result<Vec<Team<Producing<'a>, Producer>>> {
    let workload = shared.workload;
    let count = workload.topics * workload.producers;
    let team = |first| {
        let mut thread = Producing::new(shared, Routes::new(client.sibling(), shared));
        let numbers = (first..count).step_by(workload.threads);
        let producers = numbers.map(|number| thread.connect(number));
        let producers = producers.collect::<Result<_>>()?;
        Ok((thread, producers))
    };
    (0..workload.threads.min(count)).map(team).collect()
}

fn connect_consumers<'a>(
    client: &mut Client,
    shared: &'a Shared<'a>,
) -> Result<Vec<Team<Consuming<'a>, Consumer>>> {
    let workload = shared.workload;
    let edge = match workload.producers {
        0 => Edge::LogStart,
        _ => Edge::HighWatermark,
    };
    let mut teams: Vec<Team<Consuming, Consumer>> = Vec::new();
    let mut number = 0;
    for (topic, layout) in shared.topics.iter().enumerate() {
        // Leaders answer this only once they serve, so the run does not time their start.
        let mut starts = client.offsets(&layout.name, edge)?;
        starts.truncate(layout.partitions.len());
        let members = workload.consumers.min(starts.len());
        for member in (0..workload.subscriptions).flat_map(|_| 0..members) {
            if number < workload.threads {
                let routes = Routes::new(client.sibling(), shared);
                teams.push((Consuming::new(shared, routes), Vec::new()));
            }
            let (thread, consumers) = &mut teams[number % workload.threads];
            let own = starts.iter().copied().enumerate().skip(member);
            consumers.push(thread.connect(topic, own.step_by(members).collect())?);
            number += 1;
        }
    }
    Ok(teams)
}

/// How far consumers must read, now that nothing more is produced.
fn goals(
    client: &mut Client,
    shared: &Shared,
    producers: &[Team<Producing, Producer>],
    may_end: bool,
) -> Result<Vec<Vec<Offset>>> {
    let mut goals = Vec::new();
    for topic in &shared.topics {
        // An acknowledged record may have ended on arrival, above the high watermark.
        let mut ends = match may_end && shared.workload.subscriptions > 0 {
            true => client.offsets(&topic.name, Edge::HighWatermark)?,
            false => Vec::new(),
        };
        ends.resize(topic.partitions.len(), Offset(0));
        goals.push(ends);
    }
    for producer in producers
        .iter()
        .flat_map(|team| &team.1)
        .filter(|_| !may_end)
    {
        for (goal, lane) in goals[producer.topic].iter_mut().zip(&producer.lanes) {
            *goal = lane.end.max(*goal);
        }
    }
    Ok(goals)
}

fn measure<'a>(client: &mut Client, pilot: &mut Pilot<'a, '_>) -> Result<Report> {
    let shared = pilot.shared;
    let may_end = may_end_records(client, shared)?;
    let mut consumers = connect_consumers(client, shared)?;
    let mut producers = connect_producers(client, shared)?;
    if producers.is_empty() {
        let _ = shared.goals.set(goals(client, shared, &[], may_end)?);
    }
    let cpu_before = cpu_seconds();
    shared.begin();
    let watched =
        |outcome: Result<()>| outcome.inspect_err(|_| shared.aborted.store(true, Relaxed));
    thread::scope(|scope| {
        let teams = consumers.iter_mut();
        let reading = teams.map(|(thread, team)| scope.spawn(|| watched(thread.drive(team))));
        let reading = reading.collect();
        let produced = thread::scope(|scope| {
            let teams = producers.iter_mut();
            let writing = teams.map(|(thread, team)| scope.spawn(|| watched(thread.drive(team))));
            pilot.follow(writing.collect())
        });
        let produced = watched(produced.and_then(|()| {
            if shared.goals.get().is_none() {
                let _ = shared
                    .goals
                    .set(goals(client, shared, &producers, may_end)?);
            }
            Ok(())
        }));
        shared.paused.store(false, Relaxed);
        produced.and(pilot.follow(reading))
    })?;

    let (mut sent, mut received) = (Measure::default(), Measure::default());
    producers
        .iter()
        .for_each(|team| sent.merge(&team.0.measure));
    consumers.iter().for_each(|c| received.merge(&c.0.measure));
    let seconds = |measure: &Measure| {
        let end_ns = match shared.end_ns() {
            u64::MAX => measure.last_ns,
            end_ns => end_ns,
        };
        end_ns.saturating_sub(nanos(shared.workload.warm_up)) as f64 / 1e9
    };
    let complete = !shared.aborted.load(Relaxed);
    Ok(Report {
        name: shared.workload.name.clone(),
        produce: (!producers.is_empty()).then(|| Flow::new(&sent, seconds(&sent))),
        consume: (!consumers.is_empty()).then(|| Flow::new(&received, seconds(&received))),
        acknowledged: shared.acknowledged.load(Relaxed),
        never_sent: producers.iter().map(|team| team.0.never_sent).sum(),
        retries: shared.retries.load(Relaxed),
        check: (!consumers.is_empty() && complete)
            .then(|| Check::new(audit(shared, &producers, &mut consumers), may_end)),
        generator_cpu_seconds: cpu_seconds() - cpu_before,
    })
}

fn audit(
    shared: &Shared,
    producers: &[Team<Producing, Producer>],
    consumers: &mut [Team<Consuming, Consumer>],
) -> Findings {
    let mut by_topic = vec![Vec::new(); shared.topics.len()];
    for producer in producers.iter().flat_map(|team| &team.1) {
        by_topic[producer.topic].push(producer);
    }
    let mut findings = Findings::default();
    for consumer in consumers.iter_mut().flat_map(|team| &mut team.1) {
        for (&partition, cursor) in &mut consumer.cursors {
            for producer in &by_topic[consumer.topic] {
                let acknowledged = producer.lanes[partition].acknowledged;
                cursor.audit.close(shared.run, producer.index, acknowledged);
            }
            findings += cursor.audit.findings;
        }
    }
    findings
}

#[derive(Clone, Copy, PartialEq)]
enum Backlog {
    Ahead,
    Building,
    Draining,
    Drained,
}

/// The calling thread, which moves the run through its phases and reports on it.
struct Pilot<'a, 'b> {
    shared: &'a Shared<'a>,
    interrupted: &'b AtomicBool,
    progress: &'b mut dyn FnMut(Progress),
    backlog: Backlog,
    /// The time, and the records acknowledged and consumed, at the last report.
    reported: (u64, u64, u64),
}

impl Pilot<'_, '_> {
    fn follow(&mut self, threads: Vec<ScopedJoinHandle<Result<()>>>) -> Result<()> {
        while !threads.iter().all(ScopedJoinHandle::is_finished) {
            thread::sleep(TICK);
            self.steer();
        }
        let join = |thread: ScopedJoinHandle<_>| thread.join();
        let outcomes = threads.into_iter().map(join);
        let mut outcomes = outcomes.map(|o| o.unwrap_or_else(|p| std::panic::resume_unwind(p)));
        outcomes.try_for_each(|outcome| outcome)
    }

    fn steer(&mut self) {
        let (shared, workload) = (self.shared, self.shared.workload);
        let now_ns = shared.now_ns();
        let closing = shared.goals.get().is_some();
        if self.interrupted.swap(false, Relaxed) {
            // The first interrupt ends the load and lets the check finish; the next ends that too.
            let again = shared.end_ns.fetch_min(now_ns, Relaxed) < now_ns;
            shared.aborted.fetch_or(again || closing, Relaxed);
        }
        let acknowledged = shared.acknowledged.load(Relaxed);
        let consumed = shared.consumed.load(Relaxed);
        let backlog = (acknowledged * workload.subscriptions as u64).saturating_sub(consumed);
        let warm = now_ns >= nanos(workload.warm_up);
        if workload.backlog_bytes > 0 && warm && !closing {
            self.steer_backlog(backlog, now_ns);
        }
        let (then_ns, then_acknowledged, then_consumed) = self.reported;
        if now_ns / 1_000_000_000 > then_ns / 1_000_000_000 {
            let seconds = (now_ns - then_ns) as f64 / 1e9;
            self.reported = (now_ns, acknowledged, consumed);
            (self.progress)(Progress {
                elapsed: Duration::from_nanos(now_ns),
                phase: match self.backlog {
                    _ if closing => "reading",
                    _ if !warm => "warming up",
                    Backlog::Building => "building backlog",
                    Backlog::Draining => "draining backlog",
                    Backlog::Ahead | Backlog::Drained => "measuring",
                },
                produced: (acknowledged - then_acknowledged) as f64 / seconds,
                consumed: (consumed - then_consumed) as f64 / seconds,
                backlog,
            });
        }
    }

    fn steer_backlog(&mut self, backlog: u64, now_ns: u64) {
        let (shared, workload) = (self.shared, self.shared.workload);
        let goal = workload.backlog_bytes as f64 / workload.value_bytes as f64;
        // Records in flight always look like a little backlog.
        let drained = (goal * (1.0 - workload.drain_ratio)).max(workload.rate / 10.0);
        self.backlog = match self.backlog {
            Backlog::Ahead => Backlog::Building,
            Backlog::Building if backlog as f64 >= goal => Backlog::Draining,
            Backlog::Draining if backlog as f64 <= drained => {
                if workload.records.is_none() {
                    let end_ns = nanos(workload.warm_up + workload.duration).max(now_ns);
                    shared.end_ns.fetch_min(end_ns, Relaxed);
                }
                Backlog::Drained
            }
            same => same,
        };
        let paused = self.backlog == Backlog::Building;
        shared.paused.store(paused, Relaxed);
    }
}

fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
