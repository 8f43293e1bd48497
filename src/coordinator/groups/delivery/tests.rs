use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::keeper::{Errand, Request};
use super::sessions::{Sessions, Step};
use super::window::{Acknowledgement, Acquired, Limits, Lock, Verdict, Window};
use super::{CLOSING, OPENING, Worker};
use crate::coordinator::groups::records::{Progress, Unfinished};
use crate::coordinator::{Quota, encode};
use crate::model::{ErrorCode, Offset, PartitionKey, TopicId};

const LIMITS: Limits = Limits {
    deliveries: 3,
    unfinished: 12,
};
const SIZE: usize = 60;

fn offsets(range: Range<usize>) -> Range<Offset> {
    Offset(range.start as i64)..Offset(range.end as i64)
}

fn lock(holder: &str, until: u64) -> Lock {
    let (holder, until) = (holder.into(), Duration::from_secs(until));
    Lock { holder, until }
}

/// One offset of a window that is kept the plain way.
#[derive(Clone, Debug, PartialEq)]
enum Record {
    Unseen,
    Available(u16),
    Locked(u16, Lock),
    Done,
}

impl Record {
    fn is_unfinished(&self) -> bool {
        matches!(self, Self::Available(_) | Self::Locked(..))
    }

    fn unlock_if(&mut self, ends: impl Fn(&Lock) -> bool) {
        match self {
            Self::Locked(count, lock) if ends(lock) && *count < LIMITS.deliveries => {
                *self = Self::Available(*count)
            }
            Self::Locked(_, lock) if ends(lock) => *self = Self::Done,
            _ => {}
        }
    }
}

/// Each offset with its count.
fn spread(runs: impl Iterator<Item = (Range<Offset>, u16)>) -> Vec<(usize, u16)> {
    runs.flat_map(|(run, count)| (run.start.0..run.end.0).map(move |it| (it as usize, count)))
        .collect()
}

#[test]
fn a_window_agrees_with_a_list_of_every_offset() {
    for seed in 0..400 {
        let (mut rng, mut window) = (
            Rng::with_seed(seed),
            Window::restore(Progress::at(Offset(0)), LIMITS),
        );
        let mut model = vec![Record::Unseen; SIZE];
        for now in 0..120 {
            let next = model
                .iter()
                .position(|it| *it == Record::Unseen)
                .unwrap_or(SIZE);
            let first = model.iter().position(Record::is_unfinished).unwrap_or(next);
            let start = rng.usize(first.saturating_sub(2)..=next + 1).min(SIZE);
            let (range, holder) = (
                start..SIZE.min(start + rng.usize(..6)),
                ["a", "b"][rng.usize(..2)],
            );
            let mut room = LIMITS.unfinished - model.iter().filter(|it| it.is_unfinished()).count();
            let again = model
                .iter()
                .position(|it| matches!(it, Record::Available(_)));
            let wanted = again.or((room > 0).then_some(next));
            assert_eq!(
                window.wanted(Offset(0), true),
                wanted.map(|it| Offset(it as i64)),
                "seed {seed}"
            );
            match rng.u8(..20) {
                0..8 => {
                    let (lock, mut expected, mut acquired) =
                        (lock(holder, now + 9), Vec::new(), Vec::new());
                    for at in range.clone() {
                        let count = match model[at] {
                            Record::Available(count) => count + 1,
                            Record::Unseen if start <= next && room > 0 => 1,
                            _ => continue,
                        };
                        room -= usize::from(model[at] == Record::Unseen);
                        model[at] = Record::Locked(count, lock.clone());
                        expected.push((at, count));
                    }
                    assert_eq!(
                        window.acquire(offsets(range), &lock, &mut acquired),
                        expected.len()
                    );
                    let acquired = acquired
                        .into_iter()
                        .map(|it: Acquired| (it.offsets, it.deliveries));
                    assert_eq!(spread(acquired), expected, "seed {seed}");
                }
                8..16 if !range.is_empty() => {
                    let verdict = [
                        Verdict::Gap,
                        Verdict::Accept,
                        Verdict::Release,
                        Verdict::Reject,
                    ][rng.usize(..4)];
                    let is_valid =
                        range
                            .clone()
                            .filter(|at| *at >= first)
                            .all(|at| match &model[at] {
                                Record::Locked(_, lock) => *lock.holder == *holder,
                                record => *record == Record::Done && verdict == Verdict::Gap,
                            });
                    let all = [Acknowledgement {
                        offsets: offsets(range.clone()),
                        verdict,
                    }];
                    assert_eq!(
                        window.acknowledge(holder, &all).is_ok(),
                        is_valid,
                        "seed {seed}"
                    );
                    for record in model[range].iter_mut().filter(|_| is_valid) {
                        match verdict {
                            Verdict::Release => record.unlock_if(|_| true),
                            _ => *record = Record::Done,
                        }
                    }
                }
                16 => {
                    window.pass(offsets(range.clone()));
                    let passes = |it: &&mut Record| {
                        matches!(it, Record::Available(_))
                            || (**it == Record::Unseen && start <= next)
                    };
                    model[range]
                        .iter_mut()
                        .filter(passes)
                        .for_each(|it| *it = Record::Done);
                }
                17 => {
                    window.release(holder);
                    model
                        .iter_mut()
                        .for_each(|it| it.unlock_if(|lock| *lock.holder == *holder));
                }
                18 => {
                    window = Window::restore(window.progress(), LIMITS);
                    for record in &mut model {
                        if let Record::Locked(count, _) = *record {
                            *record = Record::Available(count - 1);
                        }
                    }
                }
                _ => {
                    let now = Duration::from_secs(now);
                    window.expire(now);
                    model
                        .iter_mut()
                        .for_each(|it| it.unlock_if(|lock| lock.until <= now));
                    assert!(window.deadline().is_none_or(|at| at > now));
                }
            }
        }
    }
}

#[test]
fn a_list_of_acknowledgements_with_one_fault_changes_nothing() {
    let mut window = Window::restore(Progress::at(Offset(0)), LIMITS);
    window.acquire(offsets(0..2), &lock("a", 9), &mut Vec::new());
    window.acquire(offsets(2..4), &lock("b", 9), &mut Vec::new());
    let all = [0..2, 3..4].map(|range| Acknowledgement {
        offsets: offsets(range),
        verdict: Verdict::Accept,
    });
    assert_eq!(
        window.acknowledge("a", &all).unwrap_err().code,
        ErrorCode::InvalidRecordState
    );
    assert_eq!(
        (window.version(), window.progress().start()),
        (0, Offset(0))
    );
}

fn partition(index: i32) -> PartitionKey {
    let topic = TopicId(uuid::Uuid::from_u128(1));
    PartitionKey { topic, index }
}

#[test]
fn a_session_counts_its_requests_and_ends_with_its_connection() {
    let (mut sessions, quota) = (Sessions::default(), Quota::new("groups", 1_100));
    let worker = Worker {
        group: "g".into(),
        member: "m".into(),
    };
    let mut advance = |connection, epoch, added: &[i32], forgotten: &[i32]| {
        let [added, forgotten] =
            [added, forgotten].map(|it| it.iter().copied().map(partition).collect());
        let step = Step {
            connection,
            epoch,
            added,
            forgotten,
        };
        let session = sessions
            .advance(&worker, step, &quota, Duration::ZERO)
            .map_err(|it| it.code)?;
        Ok(Vec::from_iter(
            session.into_iter().map(|(key, is_new)| (key.index, is_new)),
        ))
    };
    assert_eq!(
        advance(1, CLOSING, &[], &[]),
        Err(ErrorCode::ShareSessionNotFound)
    );
    assert_eq!(advance(1, OPENING, &[0], &[]), Ok(vec![(0, true)]));
    assert_eq!(
        advance(1, 2, &[], &[]),
        Err(ErrorCode::InvalidShareSessionEpoch)
    );
    assert_eq!(advance(1, 1, &[0, 1], &[]), Ok(vec![(0, false), (1, true)]));
    assert_eq!(
        advance(1, 2, &[2], &[]),
        Err(ErrorCode::ShareSessionLimitReached)
    );
    assert_eq!(advance(1, 2, &[], &[0]), Ok(vec![(1, false)]));
    assert_eq!(advance(2, OPENING, &[], &[]), Ok(vec![]));
    assert_eq!([1, 2].map(|it| sessions.disconnect(it).len()), [0, 1]);
    assert_eq!(quota.used_bytes(), 0);
}

#[test]
fn what_a_leader_sends_its_coordinator_does_not_change() {
    let unfinished = vec![Unfinished {
        offsets: offsets(3..5),
        deliveries: 1,
    }];
    let progress = Progress {
        next: Offset(9),
        unfinished,
    };
    for (errand, golden) in [
        (Errand::Claim { topic_seen_in: 4 }, &b"\0\x08"[..]),
        (
            Errand::Store {
                sequence: 2,
                progress,
            },
            b"\x01\x02\x12\x01\x06\x0a\x01",
        ),
    ] {
        let request = Request {
            group: "g",
            partition: partition(3),
            claim: 7,
            errand,
        };
        let head = b"\x01g\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x06\x07";
        assert_eq!(encode(&request), [head, golden].concat());
    }
}
