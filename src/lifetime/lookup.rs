//! Questions to the key index that end nothing.
//!
//! Like settling, each stops with a [`Need`] and is asked again. It keeps its place in its arguments.

use std::ops::Range;

use super::{Digest, Lifetimes, Need, Slot};
use crate::model::Offset;

impl Lifetimes {
    /// The newest live record of a list that is below the offset.
    #[inline]
    pub fn newest_below(
        &mut self,
        digest: Digest,
        below: &mut Offset,
    ) -> Result<Option<Slot>, Need> {
        if let Some(newest) = self.keys.newest_unloaded(digest, *below, &self.liveness) {
            return Ok(Some(newest));
        }
        let list = self.keys.list(digest, &self.liveness, true)?;
        let (start, slots) = list.part_before(*below)?;
        let earlier = &slots[..slots.partition_point(|slot| slot.offset() < *below)];
        let newest = earlier
            .iter()
            .rfind(|it| self.liveness.is_live(it.offset()));
        if newest.is_some() || start == Offset(0) {
            return Ok(newest.copied());
        }
        *below = start;
        Err(Need::Pause)
    }

    /// The oldest of a group's newest `count` records, if it has more than those.
    pub fn oldest_of_newest(
        &mut self,
        group: Digest,
        count: usize,
    ) -> Result<Option<Offset>, Need> {
        let mut list = self.keys.list(group, &self.liveness, true)?;
        match list.len().saturating_sub(count) {
            0 => Ok(None),
            rank => {
                let oldest = list.starting_at(rank)?.first();
                Ok(Some(oldest.map_or(Offset(i64::MAX), |slot| slot.offset())))
            }
        }
    }

    /// Adds a list's live records among `rest` to `found`, oldest first, until that holds `most`.
    /// `rest` is empty once there are no more.
    pub fn gather(
        &mut self,
        digest: Digest,
        rest: &mut Range<Offset>,
        found: &mut Vec<Offset>,
        most: usize,
    ) -> Result<(), Need> {
        let list = self.keys.list(digest, &self.liveness, false)?;
        let (slots, end) = list.part_from(rest.start)?;
        let later = &slots[slots.partition_point(|slot| slot.offset() < rest.start)..];
        let later = later.iter().map(|slot| slot.offset());
        let wanted = later.take_while(|&offset| offset < rest.end);
        for offset in wanted.filter(|&offset| self.liveness.is_live(offset)) {
            if found.len() >= most {
                rest.start = offset;
                return Ok(());
            }
            found.push(offset);
        }
        rest.start = end.min(rest.end).max(rest.start);
        match rest.is_empty() {
            true => Ok(()),
            false => Err(Need::Pause),
        }
    }
}
