//! How well a replica could serve as leader, and when a damaged one may give up its files.
//!
//! The layer above judges fitness. Each follower tells its leader with every heartbeat's answer.

use std::time::Duration;

use super::group::{Core, Group};
use super::timing::{MEND_TURN, RELUCTANCE};
use crate::model::NodeId;
use crate::storage::StorageError;

/// From best to worst. The order is part of the peer protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    #[default]
    Fit,
    /// Its disk is nearly full, or has lately failed or hung.
    Ailing,
    /// Some of its records cannot be read.
    Damaged,
    /// It has yet to apply its log, or to make its key index.
    Unready,
    /// Its disk does not answer.
    Hung,
    /// Its node is shutting down.
    Leaving,
}

impl Fitness {
    pub(super) const ALL: [Self; 6] = [
        Self::Fit,
        Self::Ailing,
        Self::Damaged,
        Self::Unready,
        Self::Hung,
        Self::Leaving,
    ];

    /// How long it lets a group go without a leader before it stands. It must stand in the end,
    /// since the others may be no better, or may lack its entries.
    pub(super) fn reluctance(self) -> Option<Duration> {
        match self {
            Self::Fit => Some(Duration::ZERO),
            Self::Ailing | Self::Damaged | Self::Unready => Some(RELUCTANCE),
            Self::Hung => Some(3 * RELUCTANCE),
            Self::Leaving => None,
        }
    }
}

/// What a leader's heartbeat says of the replicas other than its receiver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Assurance {
    /// How many are in sync, and know of no damage.
    pub sound_copies: u64,
    /// They can do without the receiver while it copies the log again.
    pub may_mend: bool,
}

impl Group {
    pub fn set_fitness(&self, fitness: Fitness) {
        self.own_fitness.set(fitness);
    }

    /// While this is so, a replica that is out of sync stays out.
    pub fn set_erasing(&self, is_erasing: bool) {
        self.is_erasing.set(is_erasing);
    }

    pub(super) fn fitness(&self) -> Fitness {
        match self.host.is_leaving.get() {
            true => Fitness::Leaving,
            false => self.own_fitness.get().max(self.host.disk_fitness.get()),
        }
    }

    /// Whether it has yet to catch up after starting without its files.
    pub fn is_blank(&self) -> bool {
        self.core.borrow().follow.is_blank
    }

    /// The word of its leader, while it follows one.
    pub fn assurance(&self) -> Assurance {
        let core = self.core.borrow();
        match core.lead.is_none() && self.has_leader() {
            true => core.follow.assurance,
            false => Assurance::default(),
        }
    }

    /// The error of a read for a follower, if one has failed since the last call.
    pub fn take_read_error(&self) -> Option<StorageError> {
        self.core.borrow_mut().read_error.take()
    }

    pub(super) fn assurance_for(&self, core: &Core, to: NodeId, now: Duration) -> Assurance {
        let Some(lead) = &core.lead else {
            return Assurance::default();
        };
        let fitness = |node| match lead.followers.get(&node) {
            Some(follower) => follower.fitness,
            None => self.fitness(),
        };
        let others = || self.in_sync(core, now).filter(|&node| node != to);
        let sound = others().filter(|&node| fitness(node) < Fitness::Damaged);
        Assurance {
            sound_copies: sound.count() as u64,
            may_mend: lead.mending.is_some_and(|(node, _)| node == to)
                && self.fitness() == Fitness::Fit
                && core.can_elect_with(others().count()),
        }
    }

    /// One at a time, since a replica that starts again has no vote.
    pub(super) fn choose_follower_to_mend(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &mut core.lead else { return };
        let mut followers = lead.followers.iter();
        let damaged = followers.find(|(_, it)| it.fitness == Fitness::Damaged && it.is_heard(now));
        lead.mending.take_if(|&mut (_, until)| now >= until);
        if let Some((&node, _)) = damaged
            && lead.mending.is_none_or(|(chosen, _)| chosen == node)
        {
            lead.mending = Some((node, now + MEND_TURN));
        }
    }
}
