//! One partition under test: what it was sent, what it answered, and what it must now hold.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt};

use super::allowance::{self, Allowance, SLACK_MS};
use super::journal::note;
use super::machine::{self, Machine};
use super::model::{Mark, Model, Sent};
use super::observe::{self, Sample, View};
use super::script::{Ledger, Op, Script, Settings};
use super::wire;
use crate::model::{ApiError, Codec, ErrorCode, Offset};
use crate::partition::{Partition, PartitionSpec};
use crate::runtime::Scheduler;

type Answer = Result<(), ApiError>;

/// A write that the partition has sequenced.
struct Write {
    op: Op,
    sent_ms: i64,
    skew_ms: i64,
    /// The end of the log once it is stored.
    log_end: usize,
    answer: Rc<RefCell<Option<Answer>>>,
}

impl Write {
    fn is_acknowledged(&self) -> bool {
        *self.answer.borrow() == Some(Ok(()))
    }
}

pub struct Topic {
    pub spec: PartitionSpec,
    pub settings: Settings,
    /// Since when the settings have stood.
    pub configured_ms: i64,
    /// Fetches that ran beside the writes and the cleaner.
    samples: Rc<RefCell<Vec<Sample>>>,
    script: Script,
    /// As of the last look.
    checked: Ledger,
    /// As it is if all `writes` are stored.
    planned: Ledger,
    writes: Vec<Write>,
    /// Each with when it was surely replaced.
    old_settings: Vec<(Settings, Option<i64>)>,
}

impl Topic {
    pub fn new(number: u64, rng: Rng, now_ms: i64) -> Self {
        let mut script = Script::new(rng, number * 1_000_000);
        let (settings, mut ledger) = (script.settings(), Ledger::default());
        note(format!("topic{number} has {settings:?}"));
        ledger.apply(&Op::ChangeRule(settings.rule), now_ms);
        Self {
            spec: machine::spec(number, settings.config()),
            settings,
            configured_ms: now_ms,
            samples: Rc::default(),
            script,
            checked: ledger.clone(),
            planned: ledger,
            writes: Vec::new(),
            old_settings: Vec::new(),
        }
    }

    pub fn model(&self) -> &Model {
        &self.checked.model
    }

    /// The cluster's metadata holds new settings from now on, whatever becomes of the process.
    pub fn reconfigure(&mut self, now_ms: i64) {
        let settings = self.script.settings();
        self.adopt(settings, now_ms);
    }

    /// As [`Self::reconfigure`], with a new rule, for which every replica must read its log.
    pub fn change_rule(&mut self, now_ms: i64) {
        let mut settings = self.settings;
        while settings.rule.is_none() || settings.rule == self.settings.rule {
            settings = self.script.settings();
        }
        self.adopt(settings, now_ms);
    }

    fn adopt(&mut self, settings: Settings, now_ms: i64) {
        self.old_settings.push((self.settings, None));
        self.settings = settings;
        note(format!("{} has {:?}", self.spec.name, self.settings));
        self.spec.config = self.settings.config().into();
        self.configured_ms = now_ms;
        self.plan(Op::ChangeRule(self.settings.rule), now_ms);
    }

    /// Every machine is at the latest format level from now on. No write may be in flight.
    pub fn raise_format(&mut self, now_ms: i64) {
        if self.model().records.is_empty() {
            self.checked.model.ends_aborted = true;
            self.planned.model.ends_aborted = true;
        } else {
            note(format!(
                "{} follows the format level midway",
                self.spec.name
            ));
            self.plan(Op::RaiseFormat, now_ms);
        }
    }

    /// Sends one more write, without waiting for its answer.
    pub fn write(&mut self, machine: &Machine, partition: &Rc<Partition>, may_fail: bool) {
        let now_ms = machine.now_ms();
        self.planned.model.now_ms = now_ms;
        self.planned.model.skew_ms = machine.process.skew_ms.get();
        let applied = self.model().records.len();
        let op = self.script.op(&self.planned, &self.settings, applied);
        note(format!("{now_ms} {} {op:?}", self.spec.name));
        let is_fault = move |error: &ApiError| may_fail && is_storage_fault(error);
        let mut answered = self.send(machine, partition, &op);
        let at_once = (&mut answered).now_or_never();
        match (&op, &at_once) {
            (_, Some(Err(error))) if is_fault(error) => return note(format!("refused: {error}")),
            (Op::Refused(_, code), Some(Err(error))) if error.code == *code => return,
            (Op::Refused(..), _) | (_, Some(Err(_))) => panic!("a write got {at_once:?}"),
            _ => {}
        }
        let answer = self.plan(op, now_ms);
        if at_once.is_some() {
            answer.replace(at_once);
            return;
        }
        machine.process.spawn(Box::pin(async move {
            let result = answered.await;
            assert!(
                result.as_ref().err().is_none_or(is_fault),
                "a write got {result:?}"
            );
            answer.replace(Some(result));
        }));
    }

    /// Whether each write has its answer, or has lost the process that was to give it.
    pub fn is_answered(&self) -> bool {
        let is_over = |write: &Write| Rc::strong_count(&write.answer) == 1;
        self.writes.iter().all(is_over)
    }

    /// How far the log must reach on a node that serves it.
    pub fn acknowledged_end(&self) -> usize {
        let last = self.writes.iter().rfind(|write| write.is_acknowledged());
        last.map_or(self.model().records.len(), |write| write.log_end)
    }

    /// Its fetches count only if they end before the next check.
    pub fn start_reader(&self, machine: &Machine, mut rng: Rng, may_fail: bool) {
        let Ok(partition) = machine.partitions.get(self.spec.key) else {
            return;
        };
        let (process, samples) = (machine.process.clone(), self.samples.clone());
        machine.process.spawn(Box::pin(async move {
            for _ in 0..rng.usize(..5) {
                let until_tick_ms = 500 * rng.u64(..3) + rng.u64(..10);
                process.sleep(Duration::from_millis(until_tick_ms)).await;
                let from = rng.usize(..=partition.marks().log_end.0 as usize);
                let size = observe::fetch_size(&mut rng);
                match Sample::take(&partition, from, rng.bool(), size).await {
                    Ok(sample) => samples.borrow_mut().push(sample),
                    Err(error) => assert!(
                        error.code == ErrorCode::OffsetOutOfRange
                            || error.code == ErrorCode::NotLeaderOrFollower
                            || may_fail && is_storage_fault(&error),
                        "a fetch got {error}"
                    ),
                }
            }
        }));
    }

    /// Fails if the cleaner is late, or `files` hold what must be erased. Nothing has hindered
    /// the cleaner since `calm_since_ms`.
    pub fn check_deadlines(&self, files: &[(PathBuf, Vec<u8>)], calm_since_ms: i64) {
        let calm_since_ms = calm_since_ms.max(self.configured_ms);
        allowance::check_deadlines(self.model(), &self.settings, calm_since_ms);
        let erased = allowance::erased(self.model(), &self.settings, calm_since_ms);
        if erased.is_empty() {
            return;
        }
        for (path, content) in files {
            let late = wire::ids_in(content).find(|id| erased.contains(id));
            assert_eq!(late, None, "a record is in {path:?} past its deadline");
        }
        note("searched the files for erased records".into());
    }

    fn plan(&mut self, op: Op, sent_ms: i64) -> Rc<RefCell<Option<Answer>>> {
        self.planned.apply(&op, sent_ms);
        let answer = Rc::new(RefCell::new(None));
        self.writes.push(Write {
            op,
            sent_ms,
            skew_ms: self.planned.model.skew_ms,
            log_end: self.planned.model.records.len(),
            answer: answer.clone(),
        });
        answer
    }

    fn send(
        &self,
        machine: &Machine,
        partition: &Rc<Partition>,
        op: &Op,
    ) -> LocalBoxFuture<'static, Answer> {
        match op {
            Op::Produce(payload) | Op::Retry(payload) | Op::Refused(payload, _) => {
                let due = Offset(payload.base as i64);
                let produced = machine.produce(partition, &self.spec, payload.bytes.clone());
                Box::pin(produced.map_ok(move |base| assert_eq!(base, due, "a wrong offset")))
            }
            &Op::Begin(producer) => Box::pin(partition.begin_transaction(producer, 0).err_into()),
            &Op::End(producer, commit) => {
                Box::pin(partition.end_transaction(producer, commit, 0).err_into())
            }
            &Op::DeleteRecords(before) => {
                let deleted = partition.delete_records(Some(Offset(before as i64)));
                Box::pin(deleted.map_ok(drop).err_into())
            }
            // The config carries it. This only makes sure that the partition takes writes.
            Op::ChangeRule(_) => Box::pin(partition.append(&[], None).map_ok(drop).err_into()),
            // A log follows the level at its next key marker, also at one that it refuses.
            Op::RaiseFormat => {
                let record = Sent {
                    key: Some(0),
                    marks: vec![Mark::PurgeKeyBefore(1 << 40)],
                    ..Sent::default()
                };
                let batch = wire::encode(&[record.into()], 0, Codec::None, None);
                drop(machine.produce(partition, &self.spec, batch));
                Box::pin(partition.append(&[], None).map_ok(drop).err_into())
            }
        }
    }

    /// Finds which writes were stored, and compares. No write may be in flight. `configure` gives
    /// the partition its config again.
    pub async fn check(
        &mut self,
        machine: &Machine,
        configure: impl AsyncFn(),
        rng: &mut Rng,
    ) -> Answer {
        let partition = machine.partitions.get(self.spec.key)?;
        partition.leader_epoch()?;
        self.resolve_writes(machine, &partition, configure).await?;
        let view = View::take(&partition, rng).await?;

        let (last_look_ms, now_ms) = (self.model().now_ms, machine.now_ms());
        let is_recent = |until_ms: i64| until_ms + SLACK_MS >= last_look_ms;
        self.old_settings
            .retain_mut(|(_, until_ms)| is_recent(*until_ms.get_or_insert(now_ms)));
        let settings = self.old_settings.iter().map(|old| old.0);
        let allowance = Allowance {
            settings: &settings.chain([self.settings]).collect::<Vec<_>>(),
            last_look_ms,
            latest_ms: now_ms + machine.clock_spread_ms(),
            now_ms,
        };
        let name = &self.spec.name;
        let explained = self.explain(&view, &allowance);
        let ledger = explained.unwrap_or_else(|difference| panic!("{name}: {difference}"));
        for sample in std::mem::take(&mut self.samples).take() {
            let checked = sample.check(self.model(), &ledger.model);
            checked.unwrap_or_else(|difference| panic!("{name}: {difference}, beside writes"));
        }
        note(format!(
            "{now_ms} {name} is right: {:?}",
            partition.status()
        ));
        self.writes.clear();
        (self.checked, self.planned) = (ledger.clone(), ledger);
        Ok(())
    }

    /// What is stored must be some of the writes from the first on, with all that were acknowledged.
    async fn resolve_writes(
        &mut self,
        machine: &Machine,
        partition: &Rc<Partition>,
        configure: impl AsyncFn(),
    ) -> Answer {
        let (name, log_end) = (&self.spec.name, partition.marks().log_end.0 as usize);
        let stored = self
            .writes
            .partition_point(|write| write.log_end <= log_end);
        let lost = self.writes.split_off(stored);
        let last = self.writes.last();
        let expected = last.map_or(self.model().records.len(), |write| write.log_end);
        assert!(
            log_end >= expected && !lost.iter().any(Write::is_acknowledged),
            "{name}: an acknowledged write is lost: the log ends at {log_end}"
        );
        assert_eq!(log_end, expected, "{name}: the log ends inside a batch");
        note(format!(
            "{name} ends at {log_end}, and lost {} writes",
            lost.len()
        ));
        // Nothing shows whether the last writes that take no offset were stored, so repeat them.
        let takes_offsets = |write: &Write| matches!(write.op, Op::Produce(_) | Op::End(..));
        let last = self.writes.iter().rposition(takes_offsets);
        for write in &self.writes[last.map_or(0, |last| last + 1)..] {
            if matches!(write.op, Op::ChangeRule(_)) {
                configure().await;
            }
            if !write.is_acknowledged() && !matches!(write.op, Op::Retry(_)) {
                self.send(machine, partition, &write.op).await?;
            }
        }
        Ok(())
    }

    /// The cleaner's decisions fall between the writes, and where can matter: a record that
    /// retention has removed no longer holds its group. Some place must give just what is seen.
    fn explain(&self, view: &View, allowance: &Allowance) -> Result<Ledger, String> {
        let replay = |meanwhile: &dyn Fn(usize, &mut Model)| {
            let mut ledger = self.checked.clone();
            for (place, write) in self.writes.iter().enumerate() {
                meanwhile(place, &mut ledger.model);
                ledger.model.skew_ms = write.skew_ms;
                ledger.apply(&write.op, write.sent_ms);
            }
            let model = &mut ledger.model;
            model.now_ms = allowance.now_ms;
            allowance.adopt_cleaning(model, view);
            allowance.adopt_retention(model, view.log_start);
            if view.high_watermark <= model.first_ended_at {
                model.high_watermark = model.high_watermark.max(view.high_watermark);
            }
            view.check(model).map(|()| ledger)
        };
        let elsewhere = || {
            let starts = self.model().log_start..=view.log_start;
            let places = (0..self.writes.len()).flat_map(|p| [(p, false), (p, true)]);
            let mut cases =
                places.flat_map(|place| starts.clone().map(move |start| (place, start)));
            cases.find_map(|((wanted, cleans), start)| {
                let meanwhile = |place, model: &mut Model| {
                    if place == wanted && start <= model.records.len() {
                        if cleans {
                            allowance.adopt_cleaning(model, view);
                        }
                        allowance.adopt_retention(model, start);
                    }
                };
                replay(&meanwhile).ok()
            })
        };
        replay(&|_, _| {}).or_else(|difference| elsewhere().ok_or(difference))
    }
}

/// What a client may be told while the disk fails. It retries on both.
pub fn is_storage_fault(error: &ApiError) -> bool {
    matches!(
        error.code,
        ErrorCode::KafkaStorageError | ErrorCode::NotLeaderOrFollower
    )
}
