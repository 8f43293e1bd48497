//! [`Lifetimes`] as a checkpoint holds it. The order and the types of the fields are the format.

use std::borrow::Cow;
use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::fold::{Listing, Mirrored};
use super::{Deadlines, DigestSeed, Erasure, Lifetimes, Liveness, OffsetSet, Rules};
use crate::model::Offset;

const KEY_MARKERS: u8 = 1;
/// From format level 2 on.
const ABORTED: u8 = 1 << 1;
/// From format level 2 on: an [`ExtrasV2`] follows.
const EXTRAS: u8 = 1 << 2;
const KNOWN_FLAGS: u8 = KEY_MARKERS | ABORTED | EXTRAS;

#[derive(Serialize, Deserialize)]
struct LifetimesV1<'a> {
    log_start: Offset,
    ended: Cow<'a, OffsetSet>,
    floor: Offset,
    control: Cow<'a, OffsetSet>,
    rules: Cow<'a, Option<Rules>>,
    flags: u8,
    seed: (u64, u64),
    doomed: Cow<'a, OffsetSet>,
    mature_below: Offset,
    tombstones: Cow<'a, OffsetSet>,
    cleanings: Cow<'a, VecDeque<(i64, Offset)>>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct ExtrasV2<'a> {
    deadlines: Cow<'a, Deadlines>,
    erasure: Option<Erasure>,
    mirrored: Option<Mirrored>,
}

/// Takes no byte at all if it is `None`.
struct Trailing<T>(Option<T>);

impl<T: Serialize> Serialize for Trailing<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.serialize(serializer),
            None => serializer.serialize_unit(),
        }
    }
}

impl Lifetimes {
    pub fn to_stored(&self) -> impl Serialize {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let extras = ExtrasV2 {
            deadlines: Cow::Borrowed(&self.deadlines),
            erasure: self.erasure,
            mirrored: self.mirrored,
        };
        let extras = Some(extras).filter(|extras| *extras != ExtrasV2::default());
        let first = LifetimesV1 {
            log_start: self.liveness.log_start(),
            ended: Cow::Borrowed(self.liveness.ended()),
            floor: self.floor,
            control: Cow::Borrowed(&self.control),
            rules: Cow::Borrowed(&self.rules),
            flags: flag(self.listing.key_markers, KEY_MARKERS)
                | flag(self.listing.aborted, ABORTED)
                | flag(extras.is_some(), EXTRAS),
            seed: (self.seed.0, self.seed.1),
            doomed: Cow::Borrowed(&self.doomed),
            mature_below: self.mature_below,
            tombstones: Cow::Borrowed(&self.tombstones),
            cleanings: Cow::Borrowed(&self.cleanings),
        };
        (first, Trailing(extras))
    }

    /// Those at the front of `bytes`, with an empty key table, and what follows them.
    pub fn take_stored(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (stored, rest) = postcard::take_from_bytes::<LifetimesV1>(bytes).ok()?;
        let has = |flag| stored.flags & flag != 0;
        if has(!KNOWN_FLAGS) {
            return None;
        }
        let (extras, rest) = match has(EXTRAS) {
            true => postcard::take_from_bytes(rest).ok()?,
            false => (ExtrasV2::default(), rest),
        };
        let lifetimes = Self {
            listing: Listing {
                key_markers: has(KEY_MARKERS),
                aborted: has(ABORTED),
            },
            liveness: Liveness::new(stored.log_start, stored.ended.into_owned()),
            floor: stored.floor,
            control: stored.control.into_owned(),
            rules: stored.rules.into_owned(),
            seed: DigestSeed(stored.seed.0, stored.seed.1),
            doomed: stored.doomed.into_owned(),
            mature_below: stored.mature_below,
            tombstones: stored.tombstones.into_owned(),
            cleanings: stored.cleanings.into_owned(),
            deadlines: extras.deadlines.into_owned(),
            erasure: extras.erasure,
            mirrored: extras.mirrored,
            ..Self::default()
        };
        Some((lifetimes, rest))
    }
}
