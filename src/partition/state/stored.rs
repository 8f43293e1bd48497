//! The fold's state as a checkpoint holds it, and as a snapshot sends it.
//!
//! The order and the types of the fields are the format, and `testing/golden` pins their bytes.
//! A field of [`State`] is stored only if it is named here.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::State;
use super::producers::{Producers, StoredProducers};
use super::transactions::{Position, StoredTransactions, Transactions};
use crate::lifetime::{Lifetimes, Rules};
use crate::model::{LogIndex, Offset};
use crate::replication::Members;

/// The lifetimes follow it.
#[derive(Serialize, Deserialize)]
struct StateV1<'a> {
    applied: Position,
    settled: Position,
    high_watermark: Offset,
    unheld_watermark: Offset,
    latest_rules: Cow<'a, Option<Rules>>,
    rules_changed_ms: i64,
    rules_version: u64,
    last_first_rule: LogIndex,
    last_to_settle: LogIndex,
    members: Cow<'a, Option<Members>>,
    producers: StoredProducers,
    transactions: StoredTransactions<'a>,
}

impl State {
    pub fn to_stored(&self) -> impl Serialize {
        let stored = StateV1 {
            applied: self.applied,
            settled: self.settled,
            high_watermark: self.high_watermark,
            unheld_watermark: self.unheld_watermark,
            latest_rules: Cow::Borrowed(&self.latest_rules),
            rules_changed_ms: self.rules_changed_ms,
            rules_version: self.rules_version,
            last_first_rule: self.last_first_rule,
            last_to_settle: self.last_to_settle,
            members: Cow::Borrowed(&self.members),
            producers: self.producers.to_stored(),
            transactions: self.transactions.to_stored(),
        };
        (stored, self.lifetimes.to_stored())
    }

    /// The state at the front of `bytes`, if it is sound, and what follows it.
    pub fn take_stored(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (stored, rest) = postcard::take_from_bytes::<StateV1>(bytes).ok()?;
        let (lifetimes, rest) = Lifetimes::take_stored(rest)?;
        let state = Self {
            applied: stored.applied,
            settled: stored.settled,
            high_watermark: stored.high_watermark,
            unheld_watermark: stored.unheld_watermark,
            latest_rules: stored.latest_rules.into_owned(),
            rules_changed_ms: stored.rules_changed_ms,
            rules_version: stored.rules_version,
            last_first_rule: stored.last_first_rule,
            last_to_settle: stored.last_to_settle,
            members: stored.members.into_owned(),
            producers: Producers::from(stored.producers),
            transactions: Transactions::from(stored.transactions),
            lifetimes,
        };
        state.is_sound().then_some((state, rest))
    }
}
