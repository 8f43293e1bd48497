//! The records of `__transaction_state`. This is a stored format: add variants, and change none.
//!
//! Keys and values are postcard, so the first byte of each is its variant.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::transaction::{Phase, Transaction};
use crate::coordinator::{Unreadable, Write, decode, encode};
use crate::model::{PartitionKey, Producer, mirror};

#[derive(Serialize, Deserialize)]
enum Key<'a> {
    TransactionalId(&'a str),
}

#[derive(Serialize, Deserialize)]
enum Value {
    V0(TransactionV0),
}

#[derive(Serialize, Deserialize)]
struct TransactionV0 {
    producer: Producer,
    predecessor: Option<Producer>,
    timeout_ms: i32,
    phase: PhaseV0,
    partitions: BTreeSet<PartitionKey>,
    topics_seen_in: i64,
    started_ms: Option<i64>,
    updated_ms: i64,
}

#[derive(Serialize, Deserialize)]
enum PhaseV0 {
    Empty,
    Ongoing,
    Ending { commit: bool },
    Ended { commit: bool },
}

mirror!(Transaction <=> TransactionV0 {
    producer, predecessor, timeout_ms, phase, partitions, topics_seen_in, started_ms, updated_ms
});

impl From<Phase> for PhaseV0 {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Empty => Self::Empty,
            Phase::Ongoing => Self::Ongoing,
            Phase::Ending { commit } => Self::Ending { commit },
            Phase::Ended { commit } => Self::Ended { commit },
        }
    }
}

impl From<PhaseV0> for Phase {
    fn from(phase: PhaseV0) -> Self {
        match phase {
            PhaseV0::Empty => Self::Empty,
            PhaseV0::Ongoing => Self::Ongoing,
            PhaseV0::Ending { commit } => Self::Ending { commit },
            PhaseV0::Ended { commit } => Self::Ended { commit },
        }
    }
}

pub fn write(id: &str, state: Option<&Transaction>) -> Write {
    let value = state.map(|state| encode(&Value::V0(state.clone().into())));
    (encode(&Key::TransactionalId(id)), value)
}

pub fn read<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<(&'a str, Option<Transaction>), Unreadable> {
    let Key::TransactionalId(id) = decode(key)?;
    let value = value.map(decode).transpose()?;
    Ok((id, value.map(|Value::V0(state)| state.into())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::golden::{KEY, bytes_of};

    #[test]
    fn a_record_keeps_its_bytes_in_each_phase() {
        for (phase, hex) in [
            (Phase::Empty, "00"),
            (Phase::Ongoing, "01"),
            (Phase::Ending { commit: true }, "0201"),
            (Phase::Ended { commit: false }, "0300"),
        ] {
            let state = Transaction {
                producer: Producer { id: 7, epoch: 2 },
                predecessor: Some(Producer { id: 7, epoch: 1 }),
                timeout_ms: 1_000,
                phase,
                partitions: [KEY].into(),
                topics_seen_in: 5,
                started_ms: Some(100),
                updated_ms: 101,
            };
            let key = bytes_of("00 026964");
            let value = bytes_of(&format!("00 0e04 010e02 d00f {hex} 01 KEY 0a 01c801 ca01"));
            let record = (key.clone().into(), Some(value.clone().into()));
            assert_eq!(write("id", Some(&state)), record);
            assert_eq!(read(&key, Some(&value)).unwrap(), ("id", Some(state)));
        }
    }

    #[test]
    fn a_value_of_a_later_version_is_not_skipped() {
        assert!(read(b"\0\x02id", Some(b"\x01")).is_err());
    }
}
