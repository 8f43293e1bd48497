//! Share sessions: the partitions that each worker fetches from this node.
//!
//! A session lives on the shard that its group and member hash to, so its requests may come by any
//! connection. It ends with the connection that opened it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::coordinator::Quota;
use crate::model::{ApiError, ErrorCode, PartitionKey};
use crate::runtime::Reservation;

pub const OPENING: i32 = 0;
pub const CLOSING: i32 = -1;
/// They are gone through without a pause.
pub const MAX_SESSION_PARTITIONS: usize = 20_000;
const SESSION_BYTES: usize = 512;
/// Its place in the session, and in a fetch that waits.
const PARTITION_BYTES: usize = 256;

/// A member of a share group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Worker {
    pub group: Arc<str>,
    pub member: Arc<str>,
}

/// One request of a session.
pub struct Step {
    pub connection: u64,
    pub epoch: i32,
    pub added: Vec<PartitionKey>,
    pub forgotten: Vec<PartitionKey>,
}

struct Session {
    connection: u64,
    next_epoch: i32,
    partitions: BTreeSet<PartitionKey>,
    charge: Reservation,
}

#[derive(Default)]
pub struct Sessions(BTreeMap<Worker, Session>);

impl Sessions {
    /// Gives the session's partitions, each with whether it is new to it.
    pub fn advance(
        &mut self,
        worker: &Worker,
        step: Step,
        quota: &Rc<Quota>,
        now: Duration,
    ) -> Result<Vec<(PartitionKey, bool)>, ApiError> {
        let refuse = |code, message| Err(ApiError::new(code, message));
        if step.epoch == OPENING {
            self.0.remove(worker);
        }
        let known = self.0.get(worker);
        match known.map(|it| it.next_epoch) {
            None if step.epoch == OPENING => {}
            None => {
                return refuse(
                    ErrorCode::ShareSessionNotFound,
                    "The member has no session here",
                );
            }
            Some(_) if step.epoch == CLOSING => return Ok(Vec::new()),
            Some(next) if next == step.epoch => {}
            Some(_) => {
                return refuse(
                    ErrorCode::InvalidShareSessionEpoch,
                    "The session is at another epoch",
                );
            }
        }
        let mut fresh = BTreeSet::from_iter(step.added);
        fresh.retain(|key| known.is_none_or(|it| !it.partitions.contains(key)));
        let fixed_bytes = SESSION_BYTES + worker.group.len() + worker.member.len();
        let growth = fresh.len() * PARTITION_BYTES + known.map_or(fixed_bytes, |_| 0);
        if fresh.len() + known.map_or(0, |it| it.partitions.len()) > MAX_SESSION_PARTITIONS
            || !quota.admits(&worker.group, growth, now)
        {
            let message =
                "The broker's memory for groups is used up, or the session has too many partitions";
            return refuse(ErrorCode::ShareSessionLimitReached, message);
        }
        let session = self.0.entry(worker.clone()).or_insert_with(|| Session {
            connection: step.connection,
            next_epoch: OPENING,
            partitions: BTreeSet::new(),
            charge: quota.charge(0),
        });
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.partitions.extend(&fresh);
        (step.forgotten.iter()).for_each(|key| _ = session.partitions.remove(key));
        session
            .charge
            .resize(fixed_bytes + session.partitions.len() * PARTITION_BYTES);
        let partitions = session.partitions.iter();
        Ok(partitions.map(|key| (*key, fresh.contains(key))).collect())
    }

    pub fn close(&mut self, worker: &Worker) {
        self.0.remove(worker);
    }

    /// Ends the sessions that a connection opened, and gives their workers.
    pub fn disconnect(&mut self, connection: u64) -> Vec<Worker> {
        let ended = self.0.extract_if(.., |_, it| it.connection == connection);
        ended.map(|(worker, _)| worker).collect()
    }
}
