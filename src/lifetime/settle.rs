//! What each record does when it settles: its rule, its tombstone and its markers.
//!
//! The work goes in steps. A step that lacks a part of the key index, or has run for long enough,
//! stops with a [`Need`], and is run again once that is met. Running it again changes nothing more.

use super::key_table::Need;
use super::markers::{Action, markers_of};
use super::{Cause, Digest, Keyed, Lifetimes, Marker, Slot};
use crate::model::{Offset, Period};

/// About how many records are ended or looked at between two pauses.
const WORK_PER_SLICE: usize = 2048;
/// Looking through a short list, or reading one, counts as this much work.
const WORK_PER_LIST: usize = 64;

/// How far some records of one batch have been settled.
pub struct Settling<'a> {
    /// Of the batch that the markers belong to.
    base: Offset,
    append_ms: i64,
    records: &'a [Keyed],
    markers: &'a [Marker],
    /// Whether the index may hold aborted records.
    with_aborted: bool,
    /// Whether the records are live ones that were settled before, and only enter a new index.
    is_rebuild: bool,
    /// Whether `first` drops any of them.
    may_drop: bool,
    step: Step,
    work: usize,
    /// The offset after the last record that has outlived its arrival.
    pub shown: Option<Offset>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Enter,
    Count,
    /// The record's markers are gone through twice, since counts come first. A range that is being
    /// deleted has been done below the offset.
    Marker(usize, Offset),
}

/// Where the records that are younger than a window start.
#[derive(Clone, Debug)]
pub struct Horizon {
    pub offset: Offset,
    /// The times for which that is the first offset appended later.
    pub times_ms: std::ops::Range<i64>,
}

/// A list of the index whose oldest records end, and why.
#[derive(Clone, Copy)]
struct Ending {
    digest: Digest,
    cause: Cause,
}

impl<'a> Settling<'a> {
    /// Of committed records.
    pub fn new(
        (base, append_ms): (Offset, i64),
        records: &'a [Keyed],
        markers: &'a [Marker],
        with_aborted: bool,
    ) -> Self {
        Self {
            base,
            append_ms,
            records,
            markers,
            with_aborted,
            is_rebuild: false,
            may_drop: true,
            step: Step::Enter,
            work: 0,
            shown: None,
        }
    }

    /// Of live records that enter a new index. Counts and tombstones act on them.
    pub fn rebuilding(records: &'a [Keyed], with_aborted: bool) -> Self {
        Self {
            is_rebuild: true,
            may_drop: false,
            ..Self::new((Offset(0), 0), records, &[], with_aborted)
        }
    }

    /// For the records of a mirror, which its source has let through.
    pub fn without_dropping(self) -> Self {
        Self {
            may_drop: false,
            ..self
        }
    }

    pub fn is_rebuild(&self) -> bool {
        self.is_rebuild
    }

    /// The digests that it will ask for, which are best loaded together.
    pub fn digests(&self) -> Vec<Digest> {
        let mut digests = Vec::with_capacity(self.records.len());
        for record in self.records {
            let whole_key =
                record.tombstone || self.markers_of(record).iter().any(Marker::is_about_key);
            let (key, group) = (record.key.filter(|_| whole_key), record.group);
            digests.extend(group.map(|(digest, _)| digest).into_iter().chain(key));
            if self.with_aborted {
                digests.extend(key.map(Digest::of_aborted_by_key));
                digests.extend(record.counted_group().map(|it| it.0.of_aborted_by_group()));
            }
        }
        digests
    }

    /// The index has the records below this offset, or `None` if it has them all.
    pub fn entered_below(&self) -> Option<Offset> {
        let next = self.records.first()?;
        Some(next.offset + i64::from(self.step != Step::Enter))
    }

    /// Counts the work that meeting a need took.
    pub fn note_need(&mut self) {
        self.work += WORK_PER_SLICE / 4;
    }

    #[inline]
    fn markers_of(&self, record: &Keyed) -> &'a [Marker] {
        markers_of(self.markers, (record.offset - self.base) as u32)
    }

    /// Only for where progress has been made, since a pause may lose what was loaded.
    #[inline]
    fn spend(&mut self, work: usize) -> Result<(), Need> {
        self.work += work;
        if self.work < WORK_PER_SLICE {
            return Ok(());
        }
        self.work = 0;
        Err(Need::Pause)
    }
}

impl Lifetimes {
    /// Lets the records and their markers take effect, as far as it can.
    pub fn settle(&mut self, run: &mut Settling) -> Result<(), Need> {
        while let Some((record, rest)) = run.records.split_first() {
            self.settle_record(record, run)?;
            (run.records, run.step) = (rest, Step::Enter);
            if !rest.is_empty() {
                run.spend(1)?;
            }
        }
        Ok(())
    }

    /// Lists an aborted record, so that what ends its key's earlier records can find it.
    pub fn enter_aborted(&mut self, record: &Keyed) {
        let by_key = record.key.map(Digest::of_aborted_by_key);
        let by_group = record.counted_group().map(|it| it.0.of_aborted_by_group());
        for digest in by_key.into_iter().chain(by_group) {
            self.keys.push(digest, Slot::new(record.offset, false));
        }
    }

    #[inline]
    fn settle_record(&mut self, record: &Keyed, run: &mut Settling) -> Result<(), Need> {
        let (own, markers) = (record.offset, run.markers_of(record));
        if run.step == Step::Enter {
            if markers.iter().any(|marker| marker.deletes_carrier(own)) {
                run.step = Step::Marker(0, Offset(0));
            } else if run.may_drop && self.is_duplicate(record, run.append_ms)? {
                self.liveness.end(own, Cause::Duplicate);
                return Ok(());
            } else {
                self.enter(record, run)?;
                (run.step, run.shown) = (Step::Count, Some(own + 1));
            }
        }
        if run.step == Step::Count {
            if let Some((group, count)) = record.counted_group() {
                self.apply_count(group, count, run)?;
            }
            run.step = Step::Marker(0, Offset(0));
        }
        while let Step::Marker(n, _) = run.step
            && n < 2 * markers.len()
        {
            let action = markers[n % markers.len()].action;
            let is_due = matches!(action, Action::KeepNewestOfKey(_)) == (n < markers.len());
            if is_due {
                self.run_marker(action, record, run)?;
            }
            run.step = Step::Marker(n + 1, Offset(0));
            run.spend(if is_due { WORK_PER_LIST / 8 } else { 0 })?;
        }
        Ok(())
    }

    #[inline]
    fn is_duplicate(&mut self, record: &Keyed, append_ms: i64) -> Result<bool, Need> {
        let Some((group, window)) = record.first_group() else {
            return Ok(false);
        };
        // A tombstone ended all before it, so it can only be first. It belongs to no group.
        let mut list = self.keys.list(group, &self.liveness, true)?;
        let (Some(rank), Some(window)) = (list.len().checked_sub(1), window) else {
            return Ok(list.len() > 1 || list.starting_at(0)?.iter().any(|it| !it.is_tombstone()));
        };
        let newest = list.starting_at(rank)?.first().copied();
        let Some(newest) = newest.filter(|slot| !slot.is_tombstone()) else {
            return Ok(false);
        };
        let time_ms = append_ms.saturating_sub(window.as_ms());
        match self.horizons.get(&window) {
            Some(known) if known.times_ms.contains(&time_ms) => Ok(newest.offset() >= known.offset),
            // A horizon only moves on.
            Some(old) if old.times_ms.start <= time_ms && newest.offset() < old.offset => Ok(false),
            _ => Err(Need::Horizon(window, time_ms)),
        }
    }

    pub fn note_horizon(&mut self, window: Period, horizon: Horizon) {
        self.horizons.insert(window, horizon);
    }

    #[inline]
    fn enter(&mut self, record: &Keyed, run: &mut Settling) -> Result<(), Need> {
        let slot = Slot::new(record.offset, record.tombstone);
        if let Some(key) = record.key {
            if record.tombstone {
                self.end_key_below(key, record.offset, Cause::Tombstone, run)?;
                self.tombstones.insert(record.offset);
            }
            self.keys.push(key, slot);
        }
        if let Some((group, _)) = record.group.filter(|it| record.key != Some(it.0)) {
            self.keys.push(group, slot);
        }
        Ok(())
    }

    /// A group grows by one record at a time, so only one can have been pushed out.
    #[inline]
    fn apply_count(&mut self, group: Digest, count: usize, run: &mut Settling) -> Result<(), Need> {
        // A long list that is within its count even with what has ended need not be counted again.
        if self.keys.is_long(group) && self.keys.list(group, &self.liveness, false)?.len() < count {
            return Ok(());
        }
        let waits_from = self.waits_from();
        let mut list = self.keys.list(group, &self.liveness, true)?;
        let mut ended = None;
        if let Some(rank) = list.len().checked_sub(count + 1)
            && let Some(&slot) = list
                .starting_at(rank)?
                .first()
                .filter(|it| !it.is_tombstone())
        {
            if slot.offset() < waits_from {
                self.liveness.end(slot.offset(), Cause::Count);
                list.remove(rank, 1);
                ended = Some(slot.offset());
            } else {
                self.doomed.insert(slot.offset());
            }
        }
        if let Some(offset) =
            ended.filter(|_| self.keys.counts_keys() && self.lists_records_twice())
        {
            self.keys.note_ended(offset..offset + 1);
        }
        let aborted = Ending {
            digest: group.of_aborted_by_group(),
            cause: Cause::Count,
        };
        self.end_aborted_before_newest(group, count, aborted, run)
    }

    /// A count only dooms the records from this offset on, since they are younger than the lag.
    #[inline]
    fn waits_from(&self) -> Offset {
        match self.rules.as_ref().is_some_and(|rules| rules.lagged) {
            true => self.mature_below,
            false => Offset(i64::MAX),
        }
    }

    fn run_marker(
        &mut self,
        action: Action,
        carrier: &Keyed,
        run: &mut Settling,
    ) -> Result<(), Need> {
        let own = carrier.offset;
        match (action, carrier.key) {
            (Action::PurgeBefore(place), _) => self.end_below(place.resolve(own), Cause::Purge),
            (Action::Delete(first, last), _) => {
                self.delete(first.resolve(own)..last.resolve(own).min(own) + 1, run)?;
            }
            (Action::PurgeKeyBefore(place), Some(key)) => {
                self.end_key_below(key, place.resolve(own), Cause::KeyMarker, run)?;
            }
            (Action::KeepNewestOfKey(count), Some(key)) => {
                self.keep_newest_of_key(key, count as usize, run)?;
            }
            // A key marker without a key is refused on arrival.
            (Action::PurgeKeyBefore(_) | Action::KeepNewestOfKey(_), None) => {}
        }
        Ok(())
    }

    /// Ends all of these offsets but the control records.
    fn delete(&mut self, offsets: std::ops::Range<Offset>, run: &mut Settling) -> Result<(), Need> {
        while let Step::Marker(n, done_below) = run.step
            && let from = self.liveness.next_live(offsets.start.max(done_below))
            && from < offsets.end
        {
            let control = self.control.runs(from..offsets.end).next();
            let control = control.unwrap_or(offsets.end..offsets.end);
            if from < control.start {
                self.liveness.end_range(from..control.start, Cause::Delete);
                self.keys.disturb();
                self.keys.note_ended(from..control.start);
            }
            run.step = Step::Marker(n, control.end);
            run.spend(WORK_PER_LIST)?;
        }
        Ok(())
    }

    fn end_key_below(
        &mut self,
        key: Digest,
        limit: Offset,
        cause: Cause,
        run: &mut Settling,
    ) -> Result<(), Need> {
        let below = |_, oldest: &[Slot]| oldest.partition_point(|slot| slot.offset() < limit);
        self.end_oldest(Ending { digest: key, cause }, false, below, run)?;
        if !run.with_aborted {
            return Ok(());
        }
        let digest = key.of_aborted_by_key();
        self.end_oldest(Ending { digest, cause }, false, below, run)
    }

    fn keep_newest_of_key(
        &mut self,
        key: Digest,
        count: usize,
        run: &mut Settling,
    ) -> Result<(), Need> {
        // Ending a record through its group's list did not tell its key's.
        if self.lists_records_twice() {
            self.keys.disturb();
            if self.keys.is_long(key) {
                self.keys.start_counting_keys();
            }
        }
        let (cause, excess) = (Cause::KeyMarker, |len: usize, _: &[Slot]| {
            len.saturating_sub(count)
        });
        self.end_oldest(Ending { digest: key, cause }, true, excess, run)?;
        let digest = key.of_aborted_by_key();
        self.end_aborted_before_newest(key, count, Ending { digest, cause }, run)
    }

    /// Ends the `aborted` records that come before the newest `count` of a list, if it has so many.
    #[inline]
    fn end_aborted_before_newest(
        &mut self,
        digest: Digest,
        count: usize,
        aborted: Ending,
        run: &mut Settling,
    ) -> Result<(), Need> {
        if !run.with_aborted {
            return Ok(());
        }
        let mut list = self.keys.list(digest, &self.liveness, true)?;
        let Some(rank) = list.len().checked_sub(count) else {
            return Ok(());
        };
        let oldest_kept = list.starting_at(rank)?.first().copied();
        let below = |_, oldest: &[Slot]| oldest.partition_point(|&slot| Some(slot) < oldest_kept);
        self.end_oldest(aborted, false, below, run)
    }

    /// `how_many` is given the list's length, if that is `exact`, and some of its oldest records.
    fn end_oldest(
        &mut self,
        Ending { digest, cause }: Ending,
        exact: bool,
        how_many: impl Fn(usize, &[Slot]) -> usize,
        run: &mut Settling,
    ) -> Result<(), Need> {
        let is_listed_twice = self.lists_records_twice();
        let waits_from = match cause {
            Cause::Count => self.waits_from(),
            _ => Offset(i64::MAX),
        };
        loop {
            let mut list = self.keys.list(digest, &self.liveness, exact)?;
            let (len, oldest) = (list.len(), list.starting_at(0)?);
            let count = how_many(len, oldest).min(oldest.len());
            if count == 0 {
                run.work += WORK_PER_LIST * usize::from(len > WORK_PER_LIST);
                return Ok(());
            }
            let offsets = oldest[..count].iter().map(|slot| slot.offset());
            // Their other lists have yet to be told.
            let mut untold = smallvec::SmallVec::<[Offset; 4]>::new();
            for offset in offsets {
                if offset >= waits_from {
                    self.doomed.insert(offset);
                } else if self.liveness.end(offset, cause) && is_listed_twice {
                    untold.push(offset);
                }
            }
            list.remove(0, count);
            for offset in untold {
                self.keys.disturb();
                self.keys.note_ended(offset..offset + 1);
            }
            // A doomed record comes back with its list, so a pause here could be for ever.
            if waits_from == Offset(i64::MAX) {
                run.spend(count)?;
            }
        }
    }
}
