//! What the records that have yet to settle will do, as far as one batch's conditions depend on it.
//!
//! It is given those records in order, and then the batch's own. What it cannot be sure of is *in
//! doubt*, which matters only if it touches the very record that a condition would find.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::markers::Action;
use super::{Digest, Keyed, Marker, OffsetSet};
use crate::model::Offset;

/// The most entries in each of its maps. Past that it stops telling records apart.
pub const MAX_FORECAST_RECORDS: usize = 1 << 15;

/// The records among which the newest is wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Among {
    Partition,
    List(Digest),
}

/// How a record comes to be in the forecast.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub append_ms: i64,
    /// Whether it is sure to be stored, and counts for the batch that is being judged.
    pub is_sure: bool,
    /// Whether it is in that batch.
    pub is_own: bool,
    /// Whether its markers are sure to have run before the next record is acknowledged.
    pub acts_at_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Newest {
    pub offset: Offset,
    pub is_tombstone: bool,
    /// Known only of a record that has not settled.
    pub append_ms: Option<i64>,
    pub is_in_doubt: bool,
}

/// What the forecast does to a live record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Lives,
    InDoubt,
    /// With all the earlier records of its key.
    EndsWithKey,
    /// With all earlier records.
    EndsWithAll,
    EndsAlone,
}

#[derive(Clone, Copy)]
struct Unsettled {
    record: Keyed,
    arrival: Arrival,
    /// How many records its group had been given before the next one.
    pushes: usize,
}

/// Oldest first. Of other batches it has only the newest record.
type Stack = SmallVec<[Unsettled; 1]>;

#[derive(Default)]
struct Endings {
    below: Offset,
    offsets: OffsetSet,
    below_by_key: FxHashMap<Digest, Offset>,
}

#[derive(Default)]
pub struct Forecast {
    partition: Option<Stack>,
    lists: FxHashMap<Digest, Stack>,
    sure: Endings,
    unsure: Endings,
    /// The records given to each counted group that holds several keys.
    pushes: FxHashMap<Digest, usize>,
    groups_span_keys: bool,
    /// Whether a count may have ended records that are not the newest of their key.
    has_counted: bool,
    is_blind: bool,
}

impl Endings {
    fn fate(&self, offset: Offset, key: Option<Digest>) -> Fate {
        let by_key = key.filter(|_| !self.below_by_key.is_empty());
        let by_key = by_key.and_then(|key| self.below_by_key.get(&key));
        match () {
            () if offset < self.below => Fate::EndsWithAll,
            () if by_key.is_some_and(|&below| offset < below) => Fate::EndsWithKey,
            () if self.offsets.contains(offset) => Fate::EndsAlone,
            () => Fate::Lives,
        }
    }

    fn end_key_below(&mut self, key: Digest, limit: Offset) {
        let below = self.below_by_key.entry(key).or_default();
        *below = limit.max(*below);
    }
}

impl Forecast {
    /// `groups_span_keys` if the topic's rule groups by a header alone.
    pub fn new(groups_span_keys: bool, records: usize) -> Self {
        let mut forecast = Self::default();
        forecast.lists.reserve(records);
        forecast.groups_span_keys = groups_span_keys;
        forecast
    }

    /// Only what is watched before its records arrive can be asked for. Says whether there was room.
    pub fn watch(&mut self, among: Among) -> bool {
        match among {
            Among::Partition => drop(self.partition.get_or_insert_default()),
            Among::List(digest) if self.lists.len() >= 3 * MAX_FORECAST_RECORDS => {
                return self.lists.contains_key(&digest);
            }
            Among::List(digest) => drop(self.lists.entry(digest).or_default()),
        }
        true
    }

    pub fn watched_digests(&self) -> impl Iterator<Item = Digest> {
        self.lists.keys().copied()
    }

    /// For what it cannot foresee, such as a change of rule. Every answer is in doubt from then on.
    pub fn go_blind(&mut self) {
        self.is_blind = true;
    }

    pub fn groups_span_keys(&self) -> bool {
        self.groups_span_keys
    }

    pub fn is_blind(&self) -> bool {
        self.is_blind
    }

    /// Takes a record that is no duplicate, with its own markers.
    #[inline]
    pub fn enter(&mut self, record: &Keyed, markers: &[Marker], arrival: Arrival) {
        let own = record.offset;
        if !markers.iter().any(|marker| marker.deletes_carrier(own)) {
            self.list(record, arrival);
            if let Some(key) = record.key.filter(|_| record.tombstone) {
                self.endings(arrival).end_key_below(key, own);
            }
        }
        for marker in markers {
            let endings = self.endings(arrival);
            match (marker.action, record.key) {
                (Action::PurgeBefore(place), _) => {
                    endings.below = endings.below.max(place.resolve(own));
                }
                (Action::Delete(first, last), _) => {
                    (endings.offsets).insert_range(first.resolve(own)..last.resolve(own) + 1);
                }
                (Action::PurgeKeyBefore(place), Some(key)) => {
                    endings.end_key_below(key, place.resolve(own));
                }
                (Action::KeepNewestOfKey(_), Some(key)) => self.unsure.end_key_below(key, own),
                (Action::PurgeKeyBefore(_) | Action::KeepNewestOfKey(_), None) => {}
            }
        }
        if self.unsure.below_by_key.len().max(self.pushes.len()) > 2 * MAX_FORECAST_RECORDS {
            (self.unsure.below_by_key, self.pushes) = Default::default();
            self.go_blind();
        }
    }

    fn endings(&mut self, arrival: Arrival) -> &mut Endings {
        match arrival.acts_at_once {
            true => &mut self.sure,
            false => &mut self.unsure,
        }
    }

    #[inline]
    fn list(&mut self, record: &Keyed, arrival: Arrival) {
        let mut pushes = 0;
        if let Some((group, _)) = record.counted_group() {
            self.has_counted = true;
            if self.groups_span_keys {
                let count = self.pushes.entry(group).or_default();
                *count += 1;
                pushes = *count;
            }
        }
        let push = |stack: &mut Stack| {
            if !arrival.is_own {
                stack.clear();
            }
            stack.push(Unsettled {
                record: *record,
                arrival,
                pushes,
            });
        };
        let group = record.first_group().map(|(digest, _)| digest);
        for digest in record
            .key
            .into_iter()
            .chain(group.filter(|&it| record.key != Some(it)))
        {
            self.lists.get_mut(&digest).map(push);
        }
        self.partition.as_mut().map(push);
    }

    fn stack(&mut self, among: Among) -> Option<&mut Stack> {
        match among {
            Among::Partition => self.partition.as_mut(),
            Among::List(digest) => self.lists.get_mut(&digest),
        }
    }

    /// The newest that lives of the records that it was given. Without one, the settled records are next.
    #[inline]
    pub fn newest(&mut self, among: Among) -> Option<Newest> {
        loop {
            let Unsettled {
                record,
                arrival,
                pushes,
            } = *self.stack(among)?.last()?;
            let fate = self.fate(record.offset, record.key);
            let is_pushed_out =
                (self.pushes_of(&record)).is_some_and(|(_, count, given)| given - pushes >= count);
            let ends = !matches!(fate, Fate::Lives | Fate::InDoubt);
            if !(ends && arrival.is_own) {
                return Some(Newest {
                    offset: record.offset,
                    is_tombstone: record.tombstone,
                    append_ms: Some(arrival.append_ms),
                    is_in_doubt: fate != Fate::Lives || !arrival.is_sure || is_pushed_out,
                });
            }
            self.stack(among)?.pop();
        }
    }

    /// All but what a count across keys does, for which see [`Self::pushes_of`].
    #[inline]
    pub fn fate(&self, offset: Offset, key: Option<Digest>) -> Fate {
        match self.sure.fate(offset, key) {
            // What this uncovers may have been pushed out.
            Fate::EndsAlone if self.has_counted => Fate::InDoubt,
            Fate::Lives if self.unsure.fate(offset, key) != Fate::Lives => Fate::InDoubt,
            fate => fate,
        }
    }

    /// Whether a settled record's fate depends on more than its offset, and on its key if that is known.
    pub fn depends_on_record(&self, is_key_known: bool) -> bool {
        let has_key_endings =
            !self.sure.below_by_key.is_empty() || !self.unsure.below_by_key.is_empty();
        !self.pushes.is_empty() || has_key_endings && !is_key_known
    }

    /// The record's group, how many it keeps, and how many it has been given, if records of other
    /// keys may push this one out.
    #[inline]
    pub fn pushes_of(&self, record: &Keyed) -> Option<(Digest, usize, usize)> {
        let (group, count) = record.counted_group().filter(|_| self.groups_span_keys)?;
        Some((group, count, *self.pushes.get(&group)?))
    }
}
