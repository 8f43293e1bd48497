//! Which of a partition's records live, and what commands do to them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    Cause, Deadlines, Digest, DigestSeed, EndedCounts, Horizon, KeyTable, Liveness, OffsetSet,
};
use crate::model::{FormatLevel, Keep, KeepRules, LogConfig, Offset, Period};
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
    pub key: Option<Digest>,
    /// Set if a rule limits the record's group.
    pub(super) group: Option<(Digest, Keep)>,
    pub tombstone: bool,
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

    /// Its group and how many records that keeps, under a count.
    #[inline]
    pub fn counted_group(&self) -> Option<(Digest, usize)> {
        match self.group? {
            (digest, Keep::Newest(count)) => Some((digest, count.get() as usize)),
            _ => None,
        }
    }

    /// Its group and that group's window, if it has one, under `first`.
    #[inline]
    pub fn first_group(&self) -> Option<(Digest, Option<Period>)> {
        match self.group? {
            (digest, Keep::First) => Some((digest, None)),
            (digest, Keep::FirstWithin(window)) => Some((digest, Some(window))),
            _ => None,
        }
    }
}

/// The latest request that no file should hold an ended record. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Erasure {
    pub below: Offset,
    /// When this replica learnt of it, by its own clock. It is about the records ended by then.
    pub learnt_ms: i64,
}

/// How far the log is a mirror's copy. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mirrored {
    pub source: uuid::Uuid,
    pub end: Offset,
}

/// The last header of this name, if there is one, with its value as a type.
#[inline]
fn type_header<'a>(record: &Record<'a>, name: &str) -> Option<Option<&'a [u8]>> {
    let found = record.headers().filter(|it| it.0 == name.as_bytes()).last();
    let unquoted = |kind: &'a [u8]| kind.strip_prefix(b"\"")?.strip_suffix(b"\"");
    found.map(|(_, kind)| kind.map(|kind| unquoted(kind).unwrap_or(kind)))
}

/// A record's type is in the header of `whittle.keep.by`, or is its key if that names none.
pub fn type_of<'a>(record: &Record<'a>, header: Option<&str>) -> Option<&'a [u8]> {
    header.map_or(record.key, |name| type_header(record, name).flatten())
}

/// What the key index lists besides the groups of a rule. Each is set for good by an entry of the log.
#[derive(Clone, Copy, Default)]
pub(super) struct Listing {
    /// Whether a key marker, a condition or a lookup has ever needed the keys.
    pub key_markers: bool,
    /// Whether aborted records end with their key's earlier ones, as they do from format level 2 on.
    pub aborted: bool,
}

#[derive(Default)]
pub struct Lifetimes {
    pub(super) liveness: Liveness,
    /// A consumer below this has missed records that nothing replaced, and must be told.
    pub(super) floor: Offset,
    /// Live commit and abort records, which markers and rules pass over.
    pub(super) control: OffsetSet,
    pub(super) rules: Option<Rules>,
    pub(super) listing: Listing,
    pub(super) seed: DigestSeed,
    /// Records that a count has pushed out, and that wait for the lag to pass.
    pub(super) doomed: OffsetSet,
    /// Records below this are older than the lag.
    pub(super) mature_below: Offset,
    /// Tombstones that have done their work, and wait for `delete.retention.ms`.
    pub(super) tombstones: OffsetSet,
    /// When Kafka's compaction reached which offset, oldest first.
    pub(super) cleanings: VecDeque<(i64, Offset)>,
    pub keys: KeyTable,
    pub deadlines: Deadlines,
    pub erasure: Option<Erasure>,
    pub mirrored: Option<Mirrored>,
    /// The last that was looked up for each window. They are only a saving, and are not stored.
    pub(super) horizons: BTreeMap<Period, Horizon>,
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
            && self.deadlines.is_sound_below(end)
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

    /// Whether it has a key index.
    pub fn is_indexed(&self) -> bool {
        self.lists_records() || self.deadlines.is_listing
    }

    /// The most entries that a record has there.
    pub fn entries_per_record(&self) -> u64 {
        let kinds = [
            self.lists_records(),
            self.lists_records_twice(),
            self.deadlines.is_listing,
        ];
        kinds.map(u64::from).iter().sum()
    }

    /// Whether the key index lists records by what is in them, so that they must be read to settle.
    pub fn lists_records(&self) -> bool {
        self.rules.is_some() || self.listing.key_markers
    }

    pub fn indexes_keys(&self) -> bool {
        self.listing.key_markers || self.rules.as_ref().is_some_and(|rules| rules.keep.by.key)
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
        self.deadlines.ticks.shrink();
        for set in [&mut self.control, &mut self.doomed, &mut self.tombstones] {
            set.shrink();
        }
    }

    /// About the memory that its sets of offsets take.
    pub fn size_bytes(&self) -> usize {
        let sets = [
            &self.control,
            &self.doomed,
            &self.tombstones,
            &self.deadlines.ticks,
        ];
        self.liveness.size_bytes() + sets.map(OffsetSet::size_bytes).iter().sum::<usize>()
    }

    /// The key table, and what says which of its records count.
    pub fn table(&mut self) -> (&mut KeyTable, &Liveness) {
        (&mut self.keys, &self.liveness)
    }

    /// The highest level whose rules it follows.
    pub fn format_level(&self) -> FormatLevel {
        match self.listing.aborted {
            true => FormatLevel::SECOND,
            false => FormatLevel::FIRST,
        }
    }

    /// Follows the rules of this level from now on. Returns whether that is news.
    pub fn raise_format_level(&mut self, level: FormatLevel) -> bool {
        let is_news = level > self.format_level();
        self.listing.aborted |= is_news;
        is_news
    }

    #[inline]
    pub fn classify(&self, record: &Record) -> Keyed {
        self.classify_by(record, record.key.filter(|_| self.indexes_keys()))
    }

    /// As if the partition indexed its keys.
    #[inline]
    pub fn classify_with_key(&self, record: &Record) -> Keyed {
        self.classify_by(record, record.key)
    }

    #[inline]
    fn classify_by(&self, record: &Record, key: Option<&[u8]>) -> Keyed {
        let mut keyed = Keyed::unindexed(record.offset);
        keyed.key = key.map(|key| self.seed.of_key(key));
        let Some(Rules { keep, .. }) = &self.rules else {
            return keyed;
        };
        let header = keep
            .by
            .header
            .as_ref()
            .and_then(|name| type_header(record, name));
        if keep.by.key && key.is_some() && record.value.is_none() && header.is_none() {
            keyed.tombstone = true;
            return keyed;
        }
        let group = match (&keep.by.header, header) {
            (None, _) => keyed.key.zip(key),
            (Some(_), Some(Some(kind))) => {
                let key = if keep.by.key { key } else { Some(&[][..]) };
                key.map(|key| (self.seed.of_group(key, kind), kind))
            }
            (Some(_), _) => None,
        };
        let group = group.map(|(digest, kind)| (digest, keep.for_type(kind)));
        keyed.group = group.filter(|&(_, rule)| rule != Keep::All);
        keyed
    }

    /// Tells the lists of a record that it has ended.
    pub fn place(&mut self, record: &Record) {
        let Keyed { key, group, .. } = self.classify(record);
        for digest in key.into_iter().chain(group.map(|(digest, _)| digest)) {
            self.keys.place(digest, record.offset);
        }
    }

    pub(super) fn end_below(&mut self, limit: Offset, cause: Cause) {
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

    /// A mirror has placed the offsets below `end`, and the `missing` ones hold no record.
    pub fn note_mirrored(&mut self, source: uuid::Uuid, missing: &OffsetSet, end: Offset) {
        self.liveness.leave_out(missing);
        self.mirrored = Some(Mirrored { source, end });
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

    /// The caller then builds the index again.
    pub fn set_rules(&mut self, rules: Option<Rules>) {
        self.rules = rules;
        self.doomed = OffsetSet::default();
        self.tombstones = OffsetSet::default();
        self.cleanings.clear();
        self.horizons.clear();
    }

    /// Indexes keys from now on. Returns whether the caller must build the index again for that.
    pub fn enable_key_markers(&mut self) -> bool {
        let starts_over = !self.indexes_keys();
        self.listing.key_markers = true;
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

    /// Ends the records of a key that the leader has looked up.
    pub fn forget(&mut self, offsets: &OffsetSet) {
        self.end_scattered(offsets, Cause::Forget);
    }

    pub fn is_control(&self, offset: Offset) -> bool {
        self.control.contains(offset)
    }

    pub(super) fn end_scattered(&mut self, offsets: &OffsetSet, cause: Cause) {
        if let Some(span) = offsets.span() {
            self.liveness.end_all(offsets, cause);
            self.keys.disturb();
            self.keys.place_everywhere(span);
        }
    }
}
