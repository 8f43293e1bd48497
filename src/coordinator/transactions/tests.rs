use std::time::Duration;

use TransactionError::{Busy, Fenced, InvalidTimeout, WrongPhase, WrongProducer};

use super::TransactionError;
use super::transaction::{Init, InitStep, Lapse, Phase, Transaction};
use crate::model::{PartitionKey, Producer, TopicId};

const STARTING: Init = Init {
    timeout_ms: 1_000,
    current: None,
};

fn epoch(epoch: i16) -> Producer {
    Producer { id: 7, epoch }
}

fn running(producer: Producer) -> Init {
    Init {
        current: Some(producer),
        ..STARTING
    }
}

fn partition(index: i32) -> PartitionKey {
    let topic = TopicId(uuid::Uuid::from_u128(1));
    PartitionKey { topic, index }
}

fn empty() -> Transaction {
    Transaction::new(7, STARTING, 0)
}

/// Opened at 100 ms.
fn ongoing() -> Transaction {
    let added = empty().add(epoch(0), &[partition(0)], 100);
    added.unwrap().unwrap()
}

fn stored(step: Result<InitStep, TransactionError>) -> Transaction {
    match step {
        Ok(InitStep::Abort(next) | InitStep::Bump(next)) => next,
        other => panic!("nothing to store: {other:?}"),
    }
}

#[test]
fn a_timeout_must_be_positive_and_within_the_limit() {
    let check = |timeout_ms| {
        Init {
            timeout_ms,
            ..STARTING
        }
        .check(std::time::Duration::from_secs(900))
    };
    assert_eq!(check(0), Err(InvalidTimeout));
    assert_eq!(check(900_000), Ok(()));
    assert_eq!(check(900_001), Err(InvalidTimeout));
}

#[test]
fn a_new_instance_aborts_the_open_transaction_and_fences_the_old_one() {
    let aborting = stored(ongoing().init(STARTING, 200));
    assert_eq!(aborting.phase, Phase::Ending { commit: false });
    assert_eq!(aborting.producer, epoch(1));
    assert_eq!(aborting.init(STARTING, 200), Err(Busy));
    let next = stored(aborting.finished(false, 200).init(STARTING, 200));
    assert_eq!((next.producer, next.phase), (epoch(2), Phase::Empty));
    assert_eq!(next.add(epoch(0), &[partition(0)], 300), Err(Fenced));
    assert_eq!(next.end(epoch(0), true, 300), Err(Fenced));
    assert_eq!(next.init(running(epoch(0)), 300), Err(Fenced));
}

#[test]
fn a_zombie_that_asks_for_an_epoch_does_not_abort_its_successor() {
    let successor = stored(empty().init(STARTING, 0));
    let open = successor
        .add(epoch(1), &[partition(0)], 0)
        .unwrap()
        .unwrap();
    assert_eq!(open.init(running(epoch(0)), 0), Err(Fenced));
}

#[test]
fn a_repeated_request_for_an_epoch_gets_the_same_one() {
    let bumped = stored(empty().init(running(epoch(0)), 0));
    assert_eq!(
        bumped.init(running(epoch(0)), 0),
        Ok(InitStep::Repeat(epoch(1)))
    );
    let aborted = stored(ongoing().init(running(epoch(0)), 0)).finished(false, 0);
    assert_eq!(
        stored(aborted.init(running(epoch(0)), 0)).init(running(epoch(0)), 0),
        Ok(InitStep::Repeat(epoch(1)))
    );
}

#[test]
fn the_producer_id_changes_before_the_epoch_overflows() {
    let last = epoch(i16::MAX - 1);
    let mut state = ongoing();
    state.producer = last;
    for init in [STARTING, running(last)] {
        let aborted = stored(state.init(init, 0)).finished(false, 0);
        assert_eq!(aborted.producer, epoch(i16::MAX));
        assert_eq!(aborted.init(init, 0), Ok(InitStep::NewProducerId));
    }
    let renewed = Transaction::new(8, running(last), 0);
    let repeated = renewed.init(running(last), 0);
    assert_eq!(repeated, Ok(InitStep::Repeat(Producer { id: 8, epoch: 0 })));
}

#[test]
fn adding_partitions_writes_only_what_is_new_and_keeps_the_deadline() {
    assert_eq!(ongoing().add(epoch(0), &[partition(0)], 500), Ok(None));
    let wider = ongoing()
        .add(epoch(0), &[partition(1)], 500)
        .unwrap()
        .unwrap();
    assert_eq!((wider.partitions.len(), wider.due_ms()), (2, 1_100));
    let stranger = Producer { id: 8, epoch: 0 };
    assert_eq!(wider.add(stranger, &[], 500), Err(WrongProducer));
}

#[test]
fn an_outcome_may_be_repeated_and_never_reversed() {
    assert_eq!(empty().end(epoch(0), false, 0), Err(WrongPhase));
    for commit in [true, false] {
        let ending = ongoing().end(epoch(0), commit, 200).unwrap().unwrap();
        assert_eq!(ending.end(epoch(0), commit, 200), Err(Busy));
        assert_eq!(ending.end(epoch(0), !commit, 200), Err(WrongPhase));
        assert_eq!(ending.add(epoch(0), &[], 200), Err(Busy));
        assert_eq!(
            (ending.time_left(200), ending.lapse(200)),
            (Duration::ZERO, Lapse::Finish)
        );
        let ended = ending.finished(commit, 200);
        assert_eq!(ended.end(epoch(0), commit, 200), Ok(None));
        assert_eq!(ended.end(epoch(0), !commit, 200), Err(WrongPhase));
        let next = ended.add(epoch(0), &[partition(1)], 300).unwrap().unwrap();
        assert_eq!(Vec::from_iter(next.partitions), [partition(1)]);
    }
}

#[test]
fn a_transaction_that_times_out_is_aborted_and_its_producer_fenced() {
    let left_ms = |now_ms| ongoing().time_left(now_ms).as_millis();
    // The last is on a clock that has been set back by an hour.
    assert_eq!([1_099, 1_100, -3_600_000].map(left_ms), [1, 0, 1_000]);
    let Lapse::Abort(aborting) = ongoing().lapse(1_100) else {
        panic!("it is due");
    };
    let aborted = aborting.finished(false, 1_100);
    assert_eq!(aborted.end(epoch(0), true, 1_200), Err(Fenced));
}

#[test]
fn a_producer_that_timed_out_gets_a_new_epoch_unless_another_has_taken_its_place() {
    let Lapse::Abort(aborting) = ongoing().lapse(1_100) else {
        panic!("it is due");
    };
    let (aborted, mut again) = (aborting.finished(false, 1_100), running(epoch(0)));
    again.timeout_ms = 5_000;
    let renewed = stored(aborted.init(again, 1_200));
    assert_eq!((renewed.producer, renewed.phase), (epoch(1), Phase::Empty));
    assert_eq!(renewed.timeout_ms, 5_000);
    let succeeded = stored(aborted.init(STARTING, 1_200));
    assert_eq!(succeeded.init(again, 1_300), Err(Fenced));
}

#[test]
fn an_id_is_forgotten_after_a_week_without_use() {
    assert_eq!(empty().time_left(0), Duration::from_millis(604_800_000));
    assert_eq!(empty().lapse(604_800_000), Lapse::Forget);
}
