//! How far each share group has come in its partitions.
//!
//! A partition's leader claims the progress, works on a copy, and stores that from time to time.
//! A new claim, or a change by an administrator, fences the claim before it.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Entry, Table, Topics};
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::modern::{Group, Kind, no_memory};
use crate::coordinator::groups::records::{Progress, ShareState, Unfinished};
use crate::coordinator::{Now, Quota};
use crate::model::{ApiError, ErrorCode, Offset, PartitionKey, TopicId};
use crate::runtime::Reservation;

pub(super) struct Shares {
    states: BTreeMap<PartitionKey, ShareState>,
    size_bytes: usize,
    charge: Reservation,
}

/// The group's id counts too, since a tombstone will repeat it.
fn state_bytes(id: &str, progress: Option<&Progress>) -> usize {
    let unfinished = progress.map_or(0, |it| it.unfinished.len());
    2 * size_of::<(PartitionKey, ShareState)>() + id.len() + unfinished * size_of::<Unfinished>()
}

impl Shares {
    pub fn new(quota: &Rc<Quota>) -> Self {
        Self {
            states: BTreeMap::new(),
            size_bytes: 0,
            charge: quota.charge(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = PartitionKey> {
        self.states.keys().copied()
    }

    pub fn set(&mut self, id: &str, key: PartitionKey, state: Option<ShareState>) {
        let bytes = |state: Option<&ShareState>| {
            state.map_or(0, |it| state_bytes(id, it.progress.as_ref()))
        };
        self.size_bytes += bytes(state.as_ref());
        self.size_bytes -= bytes(self.states.remove(&key).as_ref());
        self.states.extend(state.map(|state| (key, state)));
        self.charge.resize(self.size_bytes);
    }
}

impl Table {
    /// Gives the progress, if the group has any there. `topic_seen_in` is the claimant's metadata.
    pub fn claim_share(
        &mut self,
        id: &str,
        key: PartitionKey,
        (claim, topic_seen_in): (u64, i64),
        now: Now,
    ) -> Result<Option<Progress>, ApiError> {
        let known = self.shares(id)?.states.get(&key);
        if known.is_none() && !self.quota.admits(id, state_bytes(id, None), now.uptime) {
            return Err(no_memory());
        }
        let progress = known.and_then(|it| it.progress.clone());
        let state = ShareState {
            claim: Some(claim),
            sequence: 0,
            topic_seen_in,
            progress: progress.clone(),
        };
        self.set_share(id, key, Some(state));
        Ok(progress)
    }

    /// It is never refused for its size, which the leader's limit on locks bounds: the work is done.
    pub fn store_share(
        &mut self,
        id: &str,
        key: PartitionKey,
        (claim, sequence): (u64, u64),
        progress: Progress,
    ) -> Result<(), ErrorCode> {
        let known = self.shares(id).ok().and_then(|it| it.states.get(&key));
        let known = known.filter(|it| it.claim == Some(claim));
        let known = known.ok_or(ErrorCode::FencedStateEpoch)?;
        if sequence > known.sequence {
            let progress = Some(progress);
            self.set_share(
                id,
                key,
                Some(ShareState {
                    sequence,
                    progress,
                    ..*known
                }),
            );
        }
        Ok(())
    }

    /// The first offset that is not done, in each partition where the group has started.
    pub fn share_starts(&self, id: &str) -> Vec<(PartitionKey, Offset)> {
        let states = self.shares(id).into_iter().flat_map(|it| &it.states);
        let starts = states.filter_map(|(key, it)| Some((*key, it.progress.as_ref()?.start())));
        starts.collect()
    }

    /// Has a group without members start anew at these offsets. It is created if need be.
    pub fn set_share_starts(
        &mut self,
        id: &str,
        starts: &[(PartitionKey, Offset)],
        topic_seen_in: i64,
        now: Now,
    ) -> Result<(), ApiError> {
        let known = self
            .entries
            .contains_key(id)
            .then(|| self.idle_shares(id))
            .transpose()?;
        let is_new = |key| known.is_none_or(|it| !it.states.contains_key(key));
        let growth = starts.iter().filter(|it| is_new(&it.0)).count() * state_bytes(id, None);
        if !self.quota.admits(
            id,
            growth + known.map_or(Entry::bytes(id), |_| 0),
            now.uptime,
        ) {
            return Err(no_memory());
        }
        if known.is_none() {
            let mut group = Group::new(Kind::Share);
            group.raise_epoch();
            self.replace(id, Membership::Modern(group));
            self.after_change(id);
        }
        for &(key, start) in starts {
            let state = ShareState {
                claim: None,
                sequence: 0,
                topic_seen_in,
                progress: Some(Progress::at(start)),
            };
            self.set_share(id, key, Some(state));
        }
        Ok(())
    }

    /// Has a group without members forget these topics. Says for each whether it knew it.
    pub fn delete_shares(&mut self, id: &str, topics: &[TopicId]) -> Result<Vec<bool>, ApiError> {
        self.idle_shares(id)?;
        let mut delete = |&topic: &TopicId| {
            let [first, last] = [0, i32::MAX].map(|index| PartitionKey { topic, index });
            let states = self.entries[id].shares.states.range(first..=last);
            let keys = Vec::from_iter(states.map(|(key, _)| *key));
            keys.iter().for_each(|key| self.set_share(id, *key, None));
            !keys.is_empty()
        };
        Ok(topics.iter().map(&mut delete).collect())
    }

    /// Forgets the topics that are gone.
    pub(super) fn expire_shares(&mut self, id: &str, topics: &impl Topics) {
        let states = self
            .entries
            .get(id)
            .into_iter()
            .flat_map(|it| &it.shares.states);
        let gone = states.filter(|(key, state)| {
            topics.name(key.topic).is_none() && topics.version() > state.topic_seen_in
        });
        for key in Vec::from_iter(gone.map(|(key, _)| *key)) {
            self.set_share(id, key, None);
        }
    }

    fn shares(&self, id: &str) -> Result<&Shares, ApiError> {
        self.of_kind(id, Kind::Share)?;
        Ok(&self.entries[id].shares)
    }

    fn idle_shares(&self, id: &str) -> Result<&Shares, ApiError> {
        match self.of_kind(id, Kind::Share)?.is_empty() {
            true => self.shares(id),
            false => Err(ApiError::new(
                ErrorCode::NonEmptyGroup,
                "The group has members; stop them first",
            )),
        }
    }

    fn set_share(&mut self, id: &str, key: PartitionKey, state: Option<ShareState>) {
        self.outbox.store_share(id, key, state.as_ref());
        self.entry(id).shares.set(id, key, state);
    }
}
