//! One member of a modern group, and the steps that take it to its target.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::Assignor;
use crate::coordinator::groups::member::Protocol;
use crate::model::PartitionKey;

/// The epoch of a static member that has stopped, and whose partitions wait for its successor.
pub const AWAY: i32 = -2;
/// A partition is in a target, in an assignment and in the group's index, each a B-tree.
pub const PARTITION_BYTES: usize = 160;
/// The member, its place in the group, and the first node of each of its trees.
const MEMBER_BYTES: usize = 1536;
const NAME_BYTES: usize = 2 * size_of::<String>();

pub type Names = BTreeSet<String>;
pub type Partitions = BTreeSet<PartitionKey>;
/// Partitions, each with the member's epoch when it got it.
pub type Epochs = BTreeMap<PartitionKey, i32>;

/// What a member has said of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub instance: Option<Arc<str>>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: Arc<Names>,
    pub pattern: Option<Arc<str>>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// Set while it speaks the classic protocol.
    pub classic: Option<Classic>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Classic {
    pub session_timeout: Duration,
    pub protocols: Vec<Protocol>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reconciliation {
    /// It has all that its epoch gives it.
    #[default]
    Stable,
    /// It must give partitions up before it may enter the next epoch.
    Revoking,
    /// Others have yet to give up some of its target.
    Waiting,
}

/// What a member has been told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Current {
    pub epoch: i32,
    /// The epoch that it still believes in, if it missed the last answer.
    pub previous_epoch: i32,
    pub state: Reconciliation,
    pub assigned: Epochs,
    /// No longer assigned, and not yet given up.
    pub revoking: Epochs,
}

#[derive(Default)]
pub struct Member {
    pub profile: Profile,
    pub target: Rc<Partitions>,
    pub current: Current,
    pub session_end: Duration,
    /// When it is removed unless it has revoked, or as a classic member joined or synced.
    pub step_deadline: Option<Duration>,
}

pub fn names_bytes(names: &Names) -> usize {
    names.iter().map(|name| NAME_BYTES + name.len()).sum()
}

impl Profile {
    /// About how much memory a member with this profile takes, less its partitions.
    pub fn size_bytes(&self, id: &str) -> usize {
        let optional = [
            self.instance.as_deref(),
            self.pattern.as_deref(),
            self.rack.as_deref(),
        ];
        let texts = [id, &self.client_id, &self.client_host].into_iter();
        let protocols = self.classic.iter().flat_map(|it| &it.protocols);
        MEMBER_BYTES
            + texts
                .chain(optional.into_iter().flatten())
                .map(str::len)
                .sum::<usize>()
            + names_bytes(&self.topics)
            + protocols.map(Protocol::size_bytes).sum::<usize>()
    }

    /// Whether an assignor would see no difference.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        (&self.topics, &self.pattern, self.assignor)
            == (&other.topics, &other.pattern, other.assignor)
    }
}

impl Current {
    /// All that the member may be consuming.
    pub fn held(&self) -> impl Iterator<Item = &PartitionKey> {
        self.assigned.keys().chain(self.revoking.keys())
    }

    /// The next step towards `target`, if there is one to take. `owned` is what the member says
    /// that it consumes, and `None` if it does not say. `is_free` is asked of what it does not hold.
    pub fn step(
        &self,
        (target, target_epoch): (&Partitions, i32),
        owned: Option<&Partitions>,
        is_free: impl Fn(&PartitionKey) -> bool,
    ) -> Option<Self> {
        let owns_any = |partitions: &Epochs| {
            (partitions.keys()).any(|key| owned.is_none_or(|owned| owned.contains(key)))
        };
        let is_settled = self.state == Reconciliation::Stable && self.epoch == target_epoch;
        if is_settled || owns_any(&self.revoking) {
            return None;
        }
        let (mut assigned, revoking): (Epochs, Epochs) =
            (self.assigned.iter()).partition(|(key, _)| target.contains(key));
        let next = if owns_any(&revoking) {
            Self {
                state: Reconciliation::Revoking,
                assigned,
                revoking,
                ..*self
            }
        } else {
            for key in target {
                if self.revoking.contains_key(key) || is_free(key) {
                    assigned.entry(*key).or_insert(target_epoch);
                }
            }
            Self {
                epoch: target_epoch,
                previous_epoch: self.previous_epoch,
                state: match assigned.len() < target.len() {
                    true => Reconciliation::Waiting,
                    false => Reconciliation::Stable,
                },
                assigned,
                revoking: Epochs::new(),
            }
        };
        (next != *self).then_some(next)
    }
}

impl Member {
    pub fn size_bytes(&self, id: &str) -> usize {
        let held = self.current.assigned.len() + self.current.revoking.len();
        // Half is for the target, so the sum over a group stays level while partitions move.
        self.profile.size_bytes(id) + (self.target.len() + held) * PARTITION_BYTES / 2
    }

    pub fn deadline(&self) -> Duration {
        self.session_end
            .min(self.step_deadline.unwrap_or(Duration::MAX))
    }
}
