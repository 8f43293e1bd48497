//! Counts the records that another config would end now, and changes nothing.
//!
//! One walk finds what each key and group holds, and a second judges each record by that. Where
//! memory does not hold them all, the two are repeated for one slice of the digests at a time.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Cleaner;
use crate::lifetime::{Digest, Keyed, Lifetimes, Rules, type_of};
use crate::model::{LogConfig, Offset, Period};
use crate::partition::Unavailable;
use crate::record::Record;
use crate::storage::StorageError;

/// The maps are cut up, so that no part's growth stalls the shard.
const PARTS: usize = 64;
/// An entry of a map that is half full.
const ENTRY_BYTES: usize = 2 * size_of::<(Digest, Tally)>();

/// It is sent between nodes, so its fields are a format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DryRun {
    pub live_records: u64,
    pub would_end: u64,
    /// Those that the config names, and some live record has.
    pub matched_types: BTreeSet<Vec<u8>>,
}

/// Of a key, a group, or both.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// A tombstone or an expiry ends the key's records below this.
    floor: Offset,
    /// The key's last tombstone, as it was when the group was last counted.
    counted_from: Offset,
    tombstone: Offset,
    members: u64,
    passed: u64,
}

/// A live record, as the config sees it.
struct Seen {
    keyed: Keyed,
    is_committed: bool,
    is_expired: bool,
}

struct Trial<'a> {
    cleaner: &'a Cleaner,
    config: &'a LogConfig,
    /// Has the new rules, and no records.
    fold: Lifetimes,
    now_ms: i64,
    retained_from: Offset,
    mature_below: Offset,
    end: Offset,
    types: BTreeSet<&'a [u8]>,
    found: DryRun,
}

impl Cleaner {
    pub async fn dry_run(&self, config: &LogConfig) -> Result<DryRun, Unavailable> {
        self.reader.require_expiry().await?;
        let _turn = self.core.shared.dry_runs.reserve(1).await;
        (self.try_config(config).await).map_err(|error| self.core.complain(error))
    }

    async fn try_config(&self, config: &LogConfig) -> Result<DryRun, StorageError> {
        let (mut clock, end) = (self.core.clock(), self.reader.state().settled.offset);
        let mut fold = Lifetimes::new(self.reader.state().lifetimes.seed());
        fold.set_rules(Rules::of(config));
        let mature_ms = clock.now_ms.saturating_sub(config.min_compaction_lag_ms);
        let named = config.keep.iter().flat_map(|it| it.named_types());
        let mut trial = Trial {
            cleaner: self,
            config,
            fold,
            now_ms: clock.now_ms,
            retained_from: self.retained_from(config, &mut clock),
            mature_below: match Rules::is_lagged(config) {
                true => self.core.log.offset_after_time(mature_ms).await?,
                false => end,
            },
            end,
            types: named
                .chain(config.ttl.iter().flat_map(|it| it.named_types()))
                .collect(),
            found: DryRun::default(),
        };
        let memory = self.core.shared.key_memory.reserve_map(usize::MAX);
        let most_entries = (memory.size_bytes() / ENTRY_BYTES).max(PARTS);
        // Each is the digests that leave this remainder by this power of two.
        let mut slices = vec![(0, 1)];
        while let Some((remainder, modulus)) = slices.pop() {
            if !trial
                .run_slice(|it| it % modulus == remainder, most_entries)
                .await?
            {
                slices.extend([remainder, remainder + modulus].map(|it| (it, 2 * modulus)));
            }
        }
        Ok(trial.found)
    }
}

impl Trial<'_> {
    /// Says whether memory held the slice. If not, nothing was counted.
    async fn run_slice(
        &mut self,
        is_in_slice: impl Fn(u64) -> bool,
        most_entries: usize,
    ) -> Result<bool, StorageError> {
        let by_key = self.config.keep.as_ref().is_none_or(|it| it.by.key);
        let takes_earlier = self.config.compact && self.config.keep.is_none();
        let has_first = self.config.keep.as_ref().is_some_and(|it| it.has_first());
        let is_own = |keyed: &Keyed| {
            let digest = keyed
                .key
                .filter(|_| by_key)
                .or(keyed.counted_group().map(|it| it.0));
            is_in_slice(digest.map_or(0, |digest| digest.low))
        };
        let mut tallies = vec![FxHashMap::<Digest, Tally>::default(); PARTS];
        let part = |digest: Digest| digest.high as usize % PARTS;
        let of_key = |tallies: &[FxHashMap<Digest, Tally>], keyed: &Keyed| {
            let tally = keyed.key.and_then(|key| tallies[part(key)].get(&key));
            tally.copied().unwrap_or_default()
        };

        let mut is_full = false;
        self.walk(
            |Seen {
                 keyed,
                 is_committed,
                 is_expired,
             }| {
                if !is_committed || !is_own(&keyed) || is_full {
                    return !is_full;
                }
                let mut grown = None;
                if let Some(key) = keyed
                    .key
                    .filter(|_| keyed.tombstone || is_expired && takes_earlier)
                {
                    let tally = tallies[part(key)].entry(key).or_default();
                    tally.floor = keyed.offset;
                    if keyed.tombstone {
                        tally.tombstone = keyed.offset + 1;
                    }
                    grown = Some(key);
                } else if let Some((group, _)) = keyed.counted_group() {
                    let tombstone = of_key(&tallies, &keyed).tombstone;
                    let tally = tallies[part(group)].entry(group).or_default();
                    if std::mem::replace(&mut tally.counted_from, tombstone) != tombstone {
                        tally.members = 0;
                    }
                    tally.members += 1;
                    grown = Some(group);
                }
                is_full = grown.is_some_and(|it| tallies[part(it)].len() > most_entries / PARTS);
                !is_full
            },
        )
        .await?;
        if is_full {
            return Ok(false);
        }

        let (retained_from, mature_below) = (self.retained_from, self.mature_below);
        let (mut live, mut ending) = (0, 0);
        self.walk(
            |Seen {
                 keyed,
                 is_committed,
                 is_expired,
             }| {
                if !is_own(&keyed) {
                    return true;
                }
                let is_superseded = keyed.offset < of_key(&tallies, &keyed).floor;
                let group = keyed.counted_group().filter(|_| !is_superseded);
                let is_pushed_out = group.is_some_and(|(group, count)| {
                    let Some(tally) = tallies[part(group)].get_mut(&group) else {
                        return false;
                    };
                    // An aborted record is not counted, and goes once a full count has come after it.
                    tally.passed += u64::from(is_committed);
                    tally.passed + count as u64 <= tally.members && keyed.offset < mature_below
                });
                let is_dropped = keyed.offset < retained_from || !is_committed && has_first;
                live += 1;
                ending += u64::from(is_superseded || is_pushed_out || is_expired || is_dropped);
                true
            },
        )
        .await?;
        self.found.live_records += live;
        self.found.would_end += ending;
        Ok(true)
    }

    /// Shows `visit` each live record that is settled, until it says to stop.
    async fn walk(&mut self, mut visit: impl FnMut(Seen) -> bool) -> Result<(), StorageError> {
        let (reader, offsets) = (&self.cleaner.reader, Offset(0)..self.end);
        let (mut walk, mut goes_on) = (reader.walk(offsets.clone(), usize::MAX), true);
        while goes_on && let Some(frame) = walk.next_in_background().await? {
            let age_ms = self.now_ms.saturating_sub(frame.header.append_time_ms);
            reader
                .visit_live(&frame, &offsets, |batch, record| {
                    if !batch.control {
                        self.note_type(&record);
                        goes_on &= visit(Seen {
                            keyed: self.fold.classify_with_key(&record),
                            is_committed: reader.state().is_committed_data(batch),
                            is_expired: self
                                .period_of(&record)
                                .is_some_and(|it| it.as_ms() <= age_ms),
                        });
                    }
                })
                .await?;
        }
        Ok(())
    }

    fn period_of(&self, record: &Record) -> Option<Period> {
        let ttl = self.config.ttl.as_ref()?;
        ttl.for_type(type_of(record, ttl.header.as_deref()))
    }

    fn note_type(&mut self, record: &Record) {
        if self.types.is_empty() {
            return;
        }
        let header = self.config.keep.as_ref().map(|it| &it.by.header);
        let header = header.or(self.config.ttl.as_ref().map(|it| &it.header));
        if let Some(kind) = type_of(record, header.and_then(Option::as_deref))
            && self.types.remove(kind)
        {
            self.found.matched_types.insert(kind.to_vec());
        }
    }
}
