//! How far a share group has come in one partition. The values are postcard.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{SHARE_STATE, partition_key};
use crate::coordinator::{Write, decode, encode};
use crate::model::{Offset, PartitionKey};

/// This is stored, and sent between nodes. Every offset below `next` is done, but for those listed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub next: Offset,
    /// In order.
    pub unfinished: Vec<Unfinished>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    pub offsets: Range<Offset>,
    /// How many deliveries of each have failed.
    pub deliveries: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShareState {
    /// Names the one leader of the partition that may store progress.
    pub claim: Option<u64>,
    /// Counts that leader's writes, so that one which was held up can't undo a later one.
    pub sequence: u64,
    /// A version of the cluster's metadata that has the topic.
    pub topic_seen_in: i64,
    /// `None` until a leader has chosen where to start.
    pub progress: Option<Progress>,
}

#[derive(Serialize, Deserialize)]
enum Value<State> {
    V0(State),
}

impl Progress {
    /// Nothing from `start` on has been delivered.
    pub fn at(start: Offset) -> Self {
        Self {
            next: start,
            unfinished: Vec::new(),
        }
    }

    /// The first offset that is not done.
    pub fn start(&self) -> Offset {
        let first = self.unfinished.first();
        first.map_or(self.next, |it| it.offsets.start)
    }
}

pub fn share_state(id: &str, partition: PartitionKey, state: Option<&ShareState>) -> Write {
    let value = state.map(|state| encode(&Value::V0(state)));
    (partition_key(SHARE_STATE, id, partition), value)
}

pub(super) fn read(value: &[u8]) -> Option<ShareState> {
    decode(value).ok().map(|Value::V0(state)| state)
}
