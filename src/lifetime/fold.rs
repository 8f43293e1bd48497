//! What markers, rules and commands do to a partition's records.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::markers::Action;
use super::{Cause, Digest, DigestSeed, EndedCounts, KeyTable, Liveness, Marker, OffsetSet, Slot};
use crate::model::{Keep, KeepRules, LogConfig, Offset};
use crate::record::Record;

/// Past this many, neighbouring cleanings merge, which only keeps some tombstones longer.
const MAX_CLEANINGS: usize = 256;

/// The part of a topic's config that the fold obeys. It reaches the fold through the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub keep: KeepRules,
    /// Whether a count waits for `min.compaction.lag.ms`.
    pub lagged: bool,
}

impl Rules {
    pub fn of(config: &LogConfig) -> Option<Self> {
        Some(Self {
            keep: config.keep.clone()?,
            lagged: Self::is_lagged(config),
        })
    }

    pub fn match_config(rules: Option<&Self>, config: &LogConfig) -> bool {
        rules.map(|rules| &rules.keep) == config.keep.as_ref()
            && rules.is_none_or(|rules| rules.lagged == Self::is_lagged(config))
    }

    pub fn is_lagged(config: &LogConfig) -> bool {
        config.min_compaction_lag_ms > 0 && config.keep.as_ref().is_some_and(KeepRules::has_count)
    }
}

/// A step of Kafka's keep-latest compaction, as the cleaner decided it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cleaning {
    pub ended: OffsetSet,
    /// Each is the latest record of its key so far.
    pub tombstones: OffsetSet,
    /// Set in a pass's last step: below this offset, every key has one live record at most.
    pub clean_below: Option<Offset>,
}

/// All that the fold needs to know of one record.
#[derive(Clone, Copy, Debug)]
pub struct Keyed {
    pub offset: Offset,
    /// Set if the partition indexes keys.
    key: Option<Digest>,
    /// Set if a rule limits the record's group.
    group: Option<(Digest, Keep)>,
    tombstone: bool,
}

impl Keyed {
    /// A record of a partition that has no key index.
    pub fn unindexed(offset: Offset) -> Self {
        Self {
            offset,
            key: None,
            group: None,
            tombstone: false,
        }
    }

    /// The digests that must be loaded before the record, with these markers, is settled.
    #[inline]
    pub fn needs(&self, markers: &[Marker]) -> impl Iterator<Item = Digest> + use<> {
        let whole_key = self.tombstone || markers.iter().any(Marker::is_about_key);
        let key = self.key.filter(|_| whole_key);
        self.group.map(|(digest, _)| digest).into_iter().chain(key)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Lifetimes {
    liveness: Liveness,
    /// A consumer below this has missed records that nothing replaced, and must be told.
    floor: Offset,
    /// Live commit and abort records, which markers and rules pass over.
    control: OffsetSet,
    rules: Option<Rules>,
    /// Whether a key marker has ever arrived.
    key_markers: bool,
    seed: DigestSeed,
    /// Records that a count has pushed out, and that wait for the lag to pass.
    doomed: OffsetSet,
    /// Records below this are older than the lag.
    mature_below: Offset,
    /// Tombstones that have done their work, and wait for `delete.retention.ms`.
    tombstones: OffsetSet,
    /// When Kafka's compaction reached which offset, oldest first.
    cleanings: VecDeque<(i64, Offset)>,
    #[serde(skip)]
    pub keys: KeyTable,
}

impl Lifetimes {
    pub fn new(seed: DigestSeed) -> Self {
        Self {
            seed,
            ..Self::default()
        }
    }

    /// Whether what was read back can be that of a log which ends at `end`.
    pub fn is_sound_below(&self, end: Offset) -> bool {
        let sets = [&self.control, &self.doomed, &self.tombstones];
        self.liveness.is_sound_below(end)
            && sets.iter().all(|set| set.is_sound_within(Offset(0)..end))
    }

    /// Whether each record has two entries in the key index: one for its key and one for its group.
    pub fn lists_records_twice(&self) -> bool {
        let rules = self.rules.as_ref();
        self.indexes_keys() && rules.is_some_and(|rules| rules.keep.by.header.is_some())
    }

    pub fn seed(&self) -> DigestSeed {
        self.seed
    }

    pub fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    pub fn floor(&self) -> Offset {
        self.floor
    }

    pub fn rules(&self) -> Option<&Rules> {
        self.rules.as_ref()
    }

    pub fn is_indexed(&self) -> bool {
        self.rules.is_some() || self.key_markers
    }

    pub fn indexes_keys(&self) -> bool {
        self.key_markers || self.rules.as_ref().is_some_and(|rules| rules.keep.by.key)
    }

    /// Live records in `range` that a consumer would be given.
    pub fn count_deliverable(&self, range: Range<Offset>) -> u64 {
        let live = self.liveness.count_live(range.clone());
        live.saturating_sub(self.control.count(range))
    }

    pub fn mature_below(&self) -> Offset {
        self.mature_below
    }

    pub fn first_tombstone(&self) -> Option<Offset> {
        self.tombstones.next_present(Offset(0))
    }

    pub fn clean_below(&self) -> Offset {
        self.clean_below_at(i64::MAX)
    }

    /// How far Kafka's compaction had come by this time.
    pub fn clean_below_at(&self, time_ms: i64) -> Offset {
        let done = self.cleanings.iter().rfind(|&&(at, _)| at <= time_ms);
        done.map_or(Offset(0), |&(_, offset)| offset)
    }

    /// When Kafka's compaction first passed this offset.
    pub fn cleaned_at(&self, offset: Offset) -> Option<i64> {
        let first = self.cleanings.iter().find(|&&(_, below)| below > offset);
        first.map(|&(at, _)| at)
    }

    pub fn take_counts(&mut self) -> EndedCounts {
        self.liveness.take_counts()
    }

    pub fn shrink(&mut self) {
        self.liveness.shrink();
        for set in [&mut self.control, &mut self.doomed, &mut self.tombstones] {
            set.shrink();
        }
    }

    /// Takes in what the disk holds for a digest.
    #[inline]
    pub fn load(&mut self, digest: Digest, stored: &[Slot]) {
        self.keys.load(digest, stored, &self.liveness);
    }

    #[inline]
    pub fn classify(&self, record: &Record) -> Keyed {
        let mut keyed = Keyed::unindexed(record.offset);
        let key = record.key.filter(|_| self.indexes_keys());
        keyed.key = key.map(|key| self.seed.of_key(key));
        let Some(Rules { keep, .. }) = &self.rules else {
            return keyed;
        };
        let header = keep.by.header.as_ref().and_then(|wanted| {
            let found = record.headers();
            found.filter(|(name, _)| *name == wanted.as_bytes()).last()
        });
        if keep.by.key && key.is_some() && record.value.is_none() && header.is_none() {
            keyed.tombstone = true;
            return keyed;
        }
        let group = match (&keep.by.header, header) {
            (None, _) => keyed.key.zip(key),
            (Some(_), Some((_, Some(kind)))) => {
                let unquoted = kind.strip_prefix(b"\"").and_then(|k| k.strip_suffix(b"\""));
                let kind = unquoted.unwrap_or(kind);
                let key = if keep.by.key { key } else { Some(&[][..]) };
                key.map(|key| (self.seed.of_group(key, kind), kind))
            }
            (Some(_), _) => None,
        };
        let group = group.map(|(digest, kind)| (digest, keep.for_type(kind)));
        keyed.group = group.filter(|&(_, rule)| rule != Keep::All);
        keyed
    }

    /// Lets a committed record and its markers take effect. Returns whether it outlives its arrival.
    #[inline]
    pub fn settle(&mut self, record: &Keyed, markers: &[Marker]) -> bool {
        let own = record.offset;
        let is_command = markers.iter().any(|marker| marker.deletes_carrier(own));
        if !is_command {
            if self.is_duplicate(record) {
                self.liveness.end(own, Cause::Duplicate);
                return false;
            }
            self.enter(record);
        }
        let is_count = |marker: &&Marker| matches!(marker.action, Action::KeepNewestOfKey(_));
        let others = markers.iter().filter(|marker| !is_count(marker));
        for marker in markers.iter().filter(is_count).chain(others) {
            self.run(marker.action, record);
        }
        !is_command
    }

    /// Puts a record in the index, and applies counts and tombstones. After a change of rule,
    /// the records already there come through here too.
    #[inline]
    pub fn enter(&mut self, record: &Keyed) {
        let slot = Slot::new(record.offset, record.tombstone);
        if let Some(key) = record.key {
            if record.tombstone {
                self.end_oldest_of_key(key, Cause::Tombstone, <[Slot]>::len);
                self.tombstones.insert(record.offset);
            }
            self.keys.push(key, slot);
        }
        let Some((group, keep)) = record.group else {
            return;
        };
        if record.key != Some(group) {
            self.keys.push(group, slot);
        }
        if let Keep::Newest(count) = keep {
            self.apply_count(group, count.get() as usize);
        }
    }

    fn is_duplicate(&mut self, record: &Keyed) -> bool {
        let Some((group, Keep::First)) = record.group else {
            return false;
        };
        let members = self.keys.live(group, &self.liveness);
        members.slots().iter().any(|slot| !slot.is_tombstone())
    }

    fn apply_count(&mut self, group: Digest, count: usize) {
        let lagged = self.rules.as_ref().is_some_and(|rules| rules.lagged);
        let members = self.keys.live(group, &self.liveness);
        let slots = members.slots();
        // A tombstone ended all before it, so it can only be first. It belongs to no group.
        let behind_tombstone = slots.first().is_some_and(|slot| slot.is_tombstone());
        let excess = &slots[..slots.len().saturating_sub(count)];
        let mut ended = 0;
        for slot in excess.iter().rev().filter(|slot| !slot.is_tombstone()) {
            if !lagged || slot.offset() < self.mature_below {
                self.liveness.end(slot.offset(), Cause::Count);
                ended += 1;
            } else if !self.doomed.insert(slot.offset()) {
                break;
            }
        }
        if behind_tombstone {
            members.drop_after_oldest(ended);
        } else {
            members.drop_oldest(ended);
        }
    }

    fn run(&mut self, action: Action, carrier: &Keyed) {
        let own = carrier.offset;
        match (action, carrier.key) {
            (Action::PurgeBefore(place), _) => self.end_below(place.resolve(own), Cause::Purge),
            (Action::Delete(first, last), _) => {
                let (mut from, end) = (first.resolve(own), last.resolve(own).min(own) + 1);
                for control in self.control.runs(from..end) {
                    self.liveness.end_range(from..control.start, Cause::Delete);
                    from = control.end;
                }
                self.liveness.end_range(from..end, Cause::Delete);
                self.keys.disturb();
            }
            (Action::PurgeKeyBefore(place), Some(key)) => {
                let below = |slot: &Slot| slot.offset() < place.resolve(own);
                self.end_oldest_of_key(key, Cause::KeyMarker, |all| all.partition_point(below));
            }
            (Action::KeepNewestOfKey(count), Some(key)) => {
                let excess = |all: &[Slot]| all.len().saturating_sub(count as usize);
                self.end_oldest_of_key(key, Cause::KeyMarker, excess);
            }
            // A key marker without a key is refused on arrival.
            (Action::PurgeKeyBefore(_) | Action::KeepNewestOfKey(_), None) => {}
        }
    }

    fn end_oldest_of_key(&mut self, key: Digest, cause: Cause, count: impl Fn(&[Slot]) -> usize) {
        // Ending a record through one of its lists does not tell the other.
        if self.lists_records_twice() {
            self.keys.disturb();
        }
        let members = self.keys.live(key, &self.liveness);
        let count = count(members.slots());
        for slot in &members.slots()[..count] {
            self.liveness.end(slot.offset(), cause);
        }
        members.drop_oldest(count);
    }

    fn end_below(&mut self, limit: Offset, cause: Cause) {
        self.liveness.end_below(limit, cause);
        for set in [&mut self.control, &mut self.doomed, &mut self.tombstones] {
            set.remove_below(limit);
        }
    }

    pub fn note_control(&mut self, offset: Offset) {
        self.control.insert(offset);
    }

    /// Hides a pure command at once, though its markers may wait for a transaction.
    pub fn hide_command(&mut self, offset: Offset) {
        self.liveness.end(offset, Cause::Delete);
    }

    pub fn end_aborted(&mut self, offsets: Range<Offset>) {
        self.liveness.end_range(offsets, Cause::Aborted);
    }

    /// For records that a repair could not read. No metric sees this, since no broker runs then.
    pub fn end_lost(&mut self, offsets: Range<Offset>) {
        let mut lost = OffsetSet::default();
        lost.insert_range(offsets);
        self.control.remove_all(&lost);
        self.end_scattered(&lost, Cause::Delete);
    }

    pub fn delete_records(&mut self, before: Offset) {
        self.floor = self.floor.max(before);
        self.end_below(before, Cause::DeleteRecords);
    }

    pub fn retain_from(&mut self, start: Offset) {
        let missed = self.liveness.end_of_live_below(start);
        self.floor = self.floor.max(missed.unwrap_or_default());
        self.end_below(start, Cause::Retention);
    }

    /// Empties the index. The caller then passes each live, committed record to [`Self::enter`].
    pub fn set_rules(&mut self, rules: Option<Rules>) {
        self.rules = rules;
        self.doomed = OffsetSet::default();
        self.tombstones = OffsetSet::default();
        self.cleanings.clear();
        self.keys = KeyTable::default();
    }

    /// Indexes keys from now on. Returns whether that emptied the index, as [`Self::set_rules`] does.
    pub fn enable_key_markers(&mut self) -> bool {
        let starts_over = !self.indexes_keys();
        self.key_markers = true;
        if starts_over {
            self.keys = KeyTable::default();
        }
        starts_over
    }

    /// The records below this offset are now older than `min.compaction.lag.ms`. A longer lag
    /// moves it back, which spares only records that no count has pushed out yet.
    pub fn mature(&mut self, below: Offset) {
        self.mature_below = below;
        let due = self.doomed.take_below(below);
        self.end_scattered(&due, Cause::Count);
    }

    pub fn expire_tombstones(&mut self, below: Offset) {
        let due = self.tombstones.take_below(below);
        self.end_scattered(&due, Cause::Tombstone);
    }

    pub fn clean(&mut self, cleaning: &Cleaning, now_ms: i64) {
        self.end_scattered(&cleaning.ended, Cause::Compaction);
        self.control.remove_all(&cleaning.ended);
        let start = self.liveness.log_start();
        self.tombstones.insert_all(&cleaning.tombstones, start);
        if let Some(below) = cleaning.clean_below {
            self.cleanings.push_back((now_ms, below));
        }
        if self.cleanings.len() > MAX_CLEANINGS {
            let gap = |&n: &usize| {
                self.cleanings[n + 1]
                    .0
                    .saturating_sub(self.cleanings[n - 1].0)
            };
            let closest = (1..MAX_CLEANINGS).min_by_key(gap).unwrap_or(1);
            self.cleanings.remove(closest);
        }
    }

    fn end_scattered(&mut self, offsets: &OffsetSet, cause: Cause) {
        if !offsets.is_empty() {
            self.liveness.end_all(offsets, cause);
            self.keys.disturb();
        }
    }
}
