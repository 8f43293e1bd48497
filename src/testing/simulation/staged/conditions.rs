//! Conditions against the model, and writers that race through changes of leader.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::stage::{Stage, secs};
use crate::lifetime::{Conflict, ConflictCause};
use crate::model::{Codec, Offset, Producer};
use crate::partition::{KeyQuery, Produced, WriteError};
use crate::record::BatchBuilder;
use crate::testing::simulation::model::{Expectation, Keeps, Mark, Model, Rule, Sent};
use crate::testing::simulation::seeds::chosen_seeds;
use crate::testing::simulation::wire;

const KEYS: usize = 3;

/// A batch that is on its way, and its offset if the model says that it is stored.
type Pending = (
    futures_util::future::LocalBoxFuture<'static, Result<Produced, WriteError>>,
    Option<usize>,
);

struct Play {
    stage: Stage,
    model: Model,
    rng: Rng,
    /// The producers that are in a transaction, each with its next sequence number.
    open: BTreeMap<i64, i32>,
    pending: Vec<Pending>,
    /// Batches that were stored, refused, and refused as in doubt.
    counts: [usize; 3],
}

fn producer(id: i64) -> Producer {
    Producer { id, epoch: 0 }
}

impl Play {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let rules = [("first", Keeps::First), ("2", Keeps::Newest(2))];
        let groups = [
            ("key", true, false),
            ("key,header:type", true, true),
            ("header:type", false, true),
        ];
        let (chosen, (by, by_key, by_header)) = (rules.get(rng.usize(..3)), groups[rng.usize(..3)]);
        let config = chosen.map(|it| [("whittle.keep", it.0), ("whittle.keep.by", by)]);
        let mut model = Model::default();
        model.raise_format();
        model.change_rule(chosen.map(|it| Rule {
            by_key,
            by_header,
            keeps: [it.1; 3],
            is_lagged: false,
        }));
        Self {
            stage: Stage::seeded(seed, 1, config.as_slice().as_flattened()),
            model,
            rng,
            open: BTreeMap::new(),
            pending: Vec::new(),
            counts: [0; 3],
        }
    }

    /// Its conditions are mostly right, if the open transactions commit.
    fn batch(&mut self) -> Vec<Rc<Sent>> {
        let (mut ahead, rng) = (self.model.supposing(|_| true), &mut self.rng);
        let count = rng.usize(1..4);
        let record = |_| {
            let (own, key, is_of_key) = (ahead.records.len(), rng.usize(..KEYS), rng.u8(..4) > 0);
            let last = match rng.u8(..8) {
                0 => own.checked_sub(rng.usize(1..6)),
                _ => ahead.last_of(is_of_key.then_some(key)),
            };
            let near = own.saturating_sub(rng.usize(..4));
            let marks = [
                Mark::PurgeKeyBefore(near),
                Mark::KeepOfKey(1),
                Mark::Delete(near, near),
                Mark::Delete(near, own),
                Mark::PurgeBefore(near),
            ];
            let sent = Rc::new(Sent {
                id: rng.u64(..),
                key: Some(key),
                padding: (rng.u8(..10) > 0).then_some(0),
                kind: Some(rng.usize(..6)),
                marks: Vec::from_iter(marks.get(rng.usize(..16)).copied()),
                expectation: rng.bool().then_some(Expectation { is_of_key, last }),
                ..Sent::default()
            });
            ahead.append(std::slice::from_ref(&sent), None);
            sent
        };
        (0..count).map(record).collect()
    }

    fn produce(&mut self) {
        let (batch, base) = (self.batch(), self.model.records.len());
        let own = self.open.keys().copied().nth(self.rng.usize(..3));
        let sender = own.map(|id| (producer(id), self.open[&id], true));
        let bytes = wire::encode(&batch, base, Codec::None, sender);
        let sent = (self.stage.led(0)).produce(self.stage.prepare(bytes).unwrap(), None);
        // A transaction's own records count. Those of the others may or may not.
        let verdicts = BTreeSet::from_iter((0..1 << self.open.len()).map(|outcomes| {
            let place = |id| self.open.keys().position(|it| *it == id).unwrap();
            let commits = |id| Some(id) == own || outcomes >> place(id) & 1 == 1;
            self.model.supposing(commits).admits(&batch)
        }));
        // What its own markers uncover, or its own counts push out, is in doubt too.
        let earlier = &batch[..batch.len() - 1];
        let counts_across_keys = self.model.rule.is_some_and(|rule| !rule.by_key);
        let is_tangled = (earlier.iter()).any(|it| counts_across_keys || !it.marks.is_empty());
        let is_stored = match self.open.is_empty() && !is_tangled {
            true => {
                let holds = verdicts.contains(&true);
                self.pending.push((Box::pin(sent), holds.then_some(base)));
                holds
            }
            false => self.check_allowing_doubt(sent, &verdicts),
        };
        if is_stored {
            self.model.append(&batch, own);
            own.and_then(|id| self.open.get_mut(&id).map(|it| *it += batch.len() as i32));
        }
    }

    fn check_allowing_doubt(
        &mut self,
        sent: impl Future<Output = Result<Produced, WriteError>>,
        verdicts: &BTreeSet<bool>,
    ) -> bool {
        let (kind, is_right) = match self.stage.world.block_on(sent) {
            Ok(_) => (0, !verdicts.contains(&false)),
            Err(WriteError::Conflict(Conflict { cause, .. })) => match cause {
                ConflictCause::InDoubt(_) => (2, true),
                _ => (1, verdicts.contains(&false)),
            },
            Err(error) => panic!("{error}"),
        };
        assert!(is_right, "outcome {kind}, and the model has {verdicts:?}");
        self.counts[kind] += 1;
        kind == 0
    }

    fn await_answers(&mut self) {
        for (answer, expected) in self.pending.drain(..) {
            let answer = self.stage.world.block_on(answer);
            let found = match &answer {
                Ok(produced) => Some(produced.base_offset.0 as usize),
                Err(WriteError::Conflict(_)) => None,
                Err(error) => panic!("{error}"),
            };
            assert_eq!(found, expected, "{:?}", answer.as_ref().err());
            self.counts[usize::from(found.is_none())] += 1;
        }
    }

    fn end_transaction(&mut self) {
        if let Some((id, _)) = self.open.pop_first() {
            let commit = self.rng.bool();
            let ended = self.stage.led(0).end_transaction(producer(id), commit, 0);
            self.stage.world.block_on(ended).unwrap();
            self.model.end_transaction(id, commit);
        }
    }

    fn step(&mut self, number: i64) {
        match self.rng.u8(..40) {
            0..=1 if self.open.len() < 2 => {
                self.await_answers();
                let begun = self.stage.led(0).begin_transaction(producer(number), 0);
                self.stage.world.block_on(begun).unwrap();
                self.open.insert(number, 0);
            }
            2..=6 => self.end_transaction(),
            7 => {
                self.await_answers();
                self.stage.cut_power(0);
                self.stage.start(0);
                self.stage.settle();
            }
            8..=14 => (self.stage).wait(Duration::from_micros(self.rng.u64(..2000))),
            _ => self.produce(),
        }
    }
}

#[test]
fn conditions_are_judged_as_the_model_judges_them() {
    let mut counts = [0; 3];
    for seed in chosen_seeds().unwrap_or(0..30) {
        println!("seed {seed}");
        let mut play = Play::new(seed);
        (0..150).for_each(|number| play.step(number));
        play.await_answers();
        (0..2).for_each(|_| play.end_transaction());
        let live = play.model.live_below(play.model.records.len(), |_| true);
        assert_eq!(play.stage.fetch_offsets(), Some(live));
        counts = std::array::from_fn(|kind| counts[kind] + play.counts[kind]);
    }
    println!("stored, refused and in doubt: {counts:?}");
    assert!(counts[0] > counts[2] && counts[1] > 0, "{counts:?}");
}

/// The offset and the value of the counter's newest record, as this node tells them.
fn read_counter(stage: &Stage, node: usize) -> Option<(Option<Offset>, usize)> {
    let query = KeyQuery {
        key: b"counter".into(),
        from: Offset(0),
        last: Some(1),
        max_records: 1,
        max_bytes: 1 << 10,
    };
    let partition = stage.replica(node, 0).ok()?;
    let found = stage.await_for(secs(1), partition.read_key(query))?.ok()?;
    let value = found.records.last().and_then(|it| it.value.as_deref());
    let count = value.map_or(0, |it| str::from_utf8(it).unwrap().parse().unwrap());
    Some((found.newest, count))
}

#[test]
fn of_writers_that_race_through_failovers_one_wins_each_count() {
    for seed in chosen_seeds().unwrap_or(0..6) {
        println!("seed {seed}");
        let (mut stage, mut rng) = (Stage::seeded(seed, 3, &[]), Rng::with_seed(seed));
        let (mut views, mut acknowledged) = ([(None, 0); 4], Vec::new());
        for _ in 0..40 {
            stage.within(secs(30), "one leads", |stage| stage.leader().is_some());
            let (leader, mut sent) = (stage.leader().unwrap(), Vec::new());
            for view in &mut views {
                let node = [leader, rng.usize(..3)][usize::from(rng.u8(..4) == 0)];
                *view = read_counter(&stage, node).unwrap_or(*view);
                let (mut batch, count) = (BatchBuilder::new(Codec::None), view.1 + 1);
                let expected = view.0.map_or("none".into(), |it| it.to_string());
                let condition = [(&b"whittle.expect.key.last"[..], Some(expected.as_bytes()))];
                let value = count.to_string();
                batch.push(0, Some(b"counter"), Some(value.as_bytes()), &condition);
                let prepared = stage.prepare(batch.finish().unwrap()).unwrap();
                if let Ok(partition) = stage.replica(leader, 0) {
                    sent.push((count, partition.produce(prepared, None)));
                }
                stage.wait(Duration::from_micros(rng.u64(..600)));
            }
            match rng.u8(..6) {
                0 => {
                    stage.cut_power(leader);
                    stage.start(leader);
                }
                1 => stage.filter(move |from, to, _| from != leader && to != leader),
                2 => drop(stage.leader().map(|_| stage.elect(rng.usize(..3)))),
                _ => {}
            }
            for (count, answer) in sent {
                let is_stored = stage
                    .await_for(secs(2), answer)
                    .is_some_and(|it| it.is_ok());
                acknowledged.extend(is_stored.then_some(count));
            }
            stage.heal();
        }
        stage.settle();
        let last = stage.values_on(0).unwrap().len();
        let counts = Vec::from_iter((1..=last).map(|it| it.to_string()));
        stage.expect_everywhere(&Vec::from_iter(counts.iter().map(String::as_str)));
        assert!(acknowledged.is_sorted_by(|a, b| a < b), "{acknowledged:?}");
        assert!((10..=last).contains(acknowledged.last().unwrap()));
    }
}
