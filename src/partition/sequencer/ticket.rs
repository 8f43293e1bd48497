//! A write's place in the log, and the wait until it may be answered.

use std::rc::Rc;

use super::Sequencer;
use crate::model::{LeaderEpoch, LogIndex};
use crate::partition::{Unavailable, WriteError};

/// A place in the log, and the leadership under which it was given.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub epoch: LeaderEpoch,
    pub index: LogIndex,
    /// How many replicas must have it, where that is more than a majority.
    pub copies: usize,
}

impl Sequencer {
    /// The place of the last write so far.
    pub(super) fn barrier(&self) -> Result<Ticket, WriteError> {
        Ok(Ticket {
            epoch: self.writing_epoch()?,
            copies: 0,
            index: self.core.log.accepted().index,
        })
    }

    pub(super) fn answer<T: 'static>(
        self: &Rc<Self>,
        sequenced: Result<(Ticket, T), WriteError>,
    ) -> impl Future<Output = Result<T, WriteError>> + use<T> {
        let sequenced = self.vouch(sequenced);
        let sequencer = self.clone();
        async move {
            let (ticket, value) = sequenced?;
            sequencer.applied(ticket).await.map(|()| value)
        }
    }

    /// Without a lease, a newer leader may have taken what would make a refused write valid.
    pub(super) fn vouch<T>(&self, sequenced: Result<T, WriteError>) -> Result<T, WriteError> {
        sequenced.map_err(|error| match self.reader.leader_epoch() {
            Err(stale) if !error.is_passing() => stale.into(),
            _ => error,
        })
    }

    pub(super) async fn applied(&self, ticket: Ticket) -> Result<(), WriteError> {
        let outcome = || self.outcome(ticket).transpose();
        self.core.changed.until(outcome).await
    }

    /// `None` while the write is still on its way. An error does not say that it was not stored.
    fn outcome(&self, ticket: Ticket) -> Result<Option<()>, WriteError> {
        let (commit, is_done) = (&self.core.commit, self.reader.done() >= ticket.index);
        let stands = commit.stands(ticket.index, ticket.epoch);
        if stands && is_done && commit.has_copies(ticket.index, ticket.copies) {
            return Ok(Some(()));
        }
        self.core.check_alive()?;
        match commit.leads_in(ticket.epoch) {
            true if is_done => self.copies_needed(true).map(|_| None),
            false if is_done || !stands => Err(Unavailable::NotLeader.into()),
            _ => Ok(None),
        }
    }

    /// `min.insync.replicas`, which as in Kafka asks for no more replicas than there are.
    pub(super) fn copies_needed(&self, is_stored: bool) -> Result<usize, WriteError> {
        let wanted = self.core.config().min_insync_replicas;
        if wanted <= 1 {
            return Ok(0);
        }
        let (in_sync, voters) = self.core.commit.in_sync_count();
        if in_sync < wanted.min(voters) {
            return Err(WriteError::TooFewReplicas {
                name: self.core.name.clone(),
                in_sync,
                wanted,
                is_stored,
            });
        }
        Ok(wanted)
    }
}
