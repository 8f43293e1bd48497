//! The headers that end records, once they have been read.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::HeaderError;
use super::headers::{DELETE, PURGE_BEFORE, PURGE_KEY_BEFORE, PURGE_KEY_KEEP, refusal};
use crate::model::{Offset, PartitionName};

/// One instruction taken out of a record's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    /// Which record of its batch carried it, from 0.
    pub record: u32,
    pub(super) action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Action {
    PurgeBefore(Place),
    PurgeKeyBefore(Place),
    KeepNewestOfKey(u64),
    /// Both ends are included.
    Delete(Place, Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Place {
    At(Offset),
    /// The carrier's own offset.
    Own,
}

/// The markers that one record of a batch carries.
#[inline]
pub fn markers_of(markers: &[Marker], record: u32) -> &[Marker] {
    let from = &markers[markers.partition_point(|marker| marker.record < record)..];
    &from[..from.partition_point(|marker| marker.record == record)]
}

impl Place {
    pub(super) fn resolve(self, own: Offset) -> Offset {
        match self {
            Self::At(offset) => offset,
            Self::Own => own,
        }
    }
}

impl Marker {
    /// Checks what depends on where the batch lands.
    pub fn check(&self, base_offset: Offset, name: &PartitionName) -> Result<(), HeaderError> {
        let own = base_offset + i64::from(self.record);
        let (first, last) = match self.action {
            Action::KeepNewestOfKey(_) => return Ok(()),
            Action::PurgeBefore(place) | Action::PurgeKeyBefore(place) => (place, place),
            Action::Delete(first, last) => (first, last),
        };
        let (first, last) = (first.resolve(own), last.resolve(own));
        let cause = match first.max(last) {
            top if top > own => format!("offset {top} is beyond this record's own offset {own}"),
            _ if first > last => format!("the range {first}-{last} runs backwards"),
            _ => return Ok(()),
        };
        Err(refusal(self.header(), &cause, name, self.record))
    }

    /// Whether a marker that was read back can belong to a batch with these offsets.
    pub fn is_sound_in(&self, offsets: &std::ops::Range<Offset>) -> bool {
        let (own, span) = (
            offsets.start + i64::from(self.record),
            self.span(offsets.start),
        );
        let last = match self.action {
            Action::Delete(..) => own,
            _ => own - 1,
        };
        own < offsets.end && *span.start() >= Offset(0) && *span.end() <= last
    }

    /// The offsets among which it ends records, once its batch is at `base_offset`.
    pub fn span(&self, base_offset: Offset) -> std::ops::RangeInclusive<Offset> {
        let own = base_offset + i64::from(self.record);
        match self.action {
            Action::PurgeBefore(end) | Action::PurgeKeyBefore(end) => {
                Offset(0)..=end.resolve(own) - 1
            }
            Action::KeepNewestOfKey(_) => Offset(0)..=own - 1,
            Action::Delete(first, last) => first.resolve(own)..=last.resolve(own),
        }
    }

    /// Whether it moves the start of the log.
    pub fn is_purge(&self) -> bool {
        matches!(self.action, Action::PurgeBefore(_))
    }

    pub fn is_about_key(&self) -> bool {
        matches!(
            self.action,
            Action::PurgeKeyBefore(_) | Action::KeepNewestOfKey(_)
        )
    }

    /// Whether it can end no record of another key than its carrier's.
    pub fn is_within_key(&self) -> bool {
        self.is_about_key() || self.action == Action::Delete(Place::Own, Place::Own)
    }

    /// Whether it makes its carrier, which is at `own`, a pure command.
    pub fn deletes_carrier(&self, own: Offset) -> bool {
        matches!(self.action, Action::Delete(_, last) if last.resolve(own) == own)
    }

    fn header(&self) -> &'static str {
        match self.action {
            Action::PurgeBefore(_) => PURGE_BEFORE,
            Action::PurgeKeyBefore(_) => PURGE_KEY_BEFORE,
            Action::KeepNewestOfKey(_) => PURGE_KEY_KEEP,
            Action::Delete(..) => DELETE,
        }
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}=", self.header())?;
        match self.action {
            Action::PurgeBefore(place) | Action::PurgeKeyBefore(place) => place.fmt(f),
            Action::KeepNewestOfKey(count) => count.fmt(f),
            Action::Delete(first, last) if first == last => first.fmt(f),
            Action::Delete(first, last) => write!(f, "{first}-{last}"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(offset) => offset.fmt(f),
            Self::Own => f.write_str("self"),
        }
    }
}
