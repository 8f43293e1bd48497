//! The members of a group of any kind.

use std::time::Duration;

use super::classic::{self, Subscriptions};
use super::modern::{self, Kind};
use crate::coordinator::Now;

/// A group that has only ever held offsets counts as classic.
pub enum Membership {
    Classic(classic::Group),
    Modern(modern::Group),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(classic::Group::default())
    }
}

/// Calls a method that both kinds have.
macro_rules! either {
    ($membership:expr, $($call:tt)*) => {
        match $membership {
            Membership::Classic(group) => group.$($call)*,
            Membership::Modern(group) => group.$($call)*,
        }
    };
}

impl Membership {
    /// The group's type, and that of its members' protocol.
    pub fn types(&self) -> (&'static str, &str) {
        match self {
            Self::Classic(group) => ("classic", &group.roster().protocol_type),
            Self::Modern(group) => (group.kind().name(), group.kind().name()),
        }
    }

    pub fn is_share(&self) -> bool {
        matches!(self, Self::Modern(group) if group.kind() == Kind::Share)
    }

    pub fn state(&self) -> &'static str {
        either!(self, state())
    }

    pub fn is_empty(&self) -> bool {
        either!(self, is_empty())
    }

    /// Nobody is in it or on the way in.
    pub fn is_idle(&self) -> bool {
        match self {
            Self::Classic(group) => group.is_idle(),
            Self::Modern(group) => group.is_empty(),
        }
    }

    /// It is idle, and has never been stored.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Classic(group) if group.is_idle() && group.roster().generation == 0)
    }

    /// When the last member left.
    pub fn emptied_ms(&self) -> Option<i64> {
        match self {
            Self::Classic(group) => group.roster().emptied_ms,
            Self::Modern(group) => group.emptied_ms(),
        }
    }

    pub fn subscriptions(&self) -> Subscriptions<'_> {
        either!(self, subscriptions())
    }

    pub fn size_bytes(&self) -> usize {
        either!(self, size_bytes())
    }

    pub fn deadline(&self) -> Option<Duration> {
        either!(self, deadline())
    }

    pub fn expire(&mut self, now: Now) {
        either!(self, expire(now));
    }
}
