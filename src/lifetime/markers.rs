//! The `whittle.*` produce headers: reading them as people write them, and refusing the rest.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{Offset, PartitionName};
use crate::record::Record;

const PREFIX: &[u8] = b"whittle.";
const PURGE_BEFORE: &str = "whittle.purge.before";
const PURGE_KEY_BEFORE: &str = "whittle.purge.key.before";
const PURGE_KEY_KEEP: &str = "whittle.purge.key.keep";
const DELETE: &str = "whittle.delete";
const HEADERS: [&str; 4] = [PURGE_BEFORE, PURGE_KEY_BEFORE, PURGE_KEY_KEEP, DELETE];

/// Each item of a `whittle.delete` list counts as one.
const MAX_PER_BATCH: usize = 1 << 18;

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

/// Why a record's `whittle.*` header refuses its batch.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct HeaderError {
    /// It names the header, and what came from the client is escaped.
    pub message: String,
    /// Counted from 0 within its batch.
    pub record: u32,
}

/// Where a batch is about to land.
pub struct MarkerScope<'a> {
    pub name: &'a PartitionName,
    pub partition_count: usize,
    /// Why no marker is allowed here, if none is.
    pub forbidden: Option<&'a str>,
}

#[inline]
pub fn is_marker_header(name: &[u8]) -> bool {
    let prefix = name.get(..PREFIX.len());
    prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(PREFIX))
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
    /// Adds the markers in the headers of `record`, which is number `index` in its batch.
    #[inline]
    pub fn collect(
        record: &Record,
        index: u32,
        scope: &MarkerScope,
        markers: &mut Vec<Self>,
    ) -> Result<(), HeaderError> {
        let mut repeats = 0;
        for (name, value) in record.headers().filter(|(name, _)| is_marker_header(name)) {
            let known = HEADERS.into_iter();
            let mut known = known.filter(|known| name.eq_ignore_ascii_case(known.as_bytes()));
            let Some(header) = known.next() else {
                let cause = format!("no such marker; there are {}", HEADERS.join(", "));
                return Err(refusal(&quoted(name), &cause, scope.name, index));
            };
            let mut add = |action| {
                let marker = Self {
                    record: index,
                    action,
                };
                if marker.is_about_key() && record.key.is_none() {
                    return Err("the record has no key".to_owned());
                }
                if markers.len() + repeats >= MAX_PER_BATCH {
                    return Err(format!("a batch may hold {MAX_PER_BATCH} markers at most"));
                }
                match markers.last() == Some(&marker) {
                    true => repeats += 1,
                    false => markers.push(marker),
                }
                Ok(())
            };
            parse(header, value, scope, &mut add)
                .map_err(|cause| refusal(header, &cause, scope.name, index))?;
        }
        Ok(())
    }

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

fn parse(
    header: &str,
    value: Option<&[u8]>,
    scope: &MarkerScope,
    add: &mut dyn FnMut(Action) -> Result<(), String>,
) -> Result<(), String> {
    if let Some(reason) = scope.forbidden {
        return Err(reason.to_owned());
    }
    let value = value.ok_or("the header has no value")?;
    let binary = <[u8; 8]>::try_from(value).ok().filter(|b| b[0] == 0);
    let binary = binary.map(|bytes| u64::from_be_bytes(bytes).to_string());
    let text = binary.as_deref().or(str::from_utf8(value).ok());
    let text = trim(text.ok_or_else(|| format!("{} is not text", quoted(value)))?);
    match header {
        PURGE_KEY_KEEP => match number(text) {
            Some(count @ 1..) => add(Action::KeepNewestOfKey(count as u64)),
            _ => Err(format!("{} is not a count of 1 or more", quoted(text))),
        },
        DELETE => text.split(',').try_for_each(|item| {
            let (guarded, rest) = scope.strip_guard(item)?;
            let (first, last) = rest.split_once('-').unwrap_or((rest, rest));
            let unreadable = |_| format!("{} is not an offset or a range", quoted(trim(item)));
            let first = place(first).map_err(unreadable)?;
            let last = place(scope.strip_guard(last)?.1).map_err(unreadable)?;
            scope.require_guard(guarded, [first, last])?;
            add(Action::Delete(first, last))
        }),
        _ => {
            let (guarded, rest) = scope.strip_guard(text)?;
            let place = place(rest)?;
            if header == PURGE_KEY_BEFORE {
                return add(Action::PurgeKeyBefore(place));
            }
            scope.require_guard(guarded, [place; 2])?;
            add(Action::PurgeBefore(place))
        }
    }
}

impl MarkerScope<'_> {
    /// Takes `topic-partition@` off the front, and says whether it was there.
    fn strip_guard<'t>(&self, text: &'t str) -> Result<(bool, &'t str), String> {
        let Some((guard, rest)) = text.split_once('@') else {
            return Ok((false, text));
        };
        let named = trim(guard).rsplit_once('-');
        let named = named.map(|(topic, index)| (topic, number(index)));
        if named != Some((&self.name.topic, Some(i64::from(self.name.index)))) {
            let guard = quoted(trim(guard));
            return Err(format!("the offset is for {guard}, but the record landed"));
        }
        Ok((true, rest))
    }

    fn require_guard(&self, guarded: bool, places: [Place; 2]) -> Result<(), String> {
        match places.into_iter().find(|&place| place != Place::Own) {
            Some(place) if !guarded && self.partition_count > 1 => Err(format!(
                "the topic has several partitions, so name the offset's own, as {}@{place} does",
                self.name
            )),
            _ => Ok(()),
        }
    }
}

fn place(text: &str) -> Result<Place, String> {
    match trim(text) {
        own if own.eq_ignore_ascii_case("self") => Ok(Place::Own),
        text => number(text)
            .map(|offset| Place::At(Offset(offset)))
            .ok_or_else(|| format!("{} is not an offset or self", quoted(text))),
    }
}

fn number(text: &str) -> Option<i64> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| digits)
}

fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '"')
}

/// A client's bytes, short and safe to log.
fn quoted(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    format!("\"{}\"", text[..text.len().min(300)].escape_ascii())
}

fn refusal(header: &str, cause: &str, name: &PartitionName, record: u32) -> HeaderError {
    let message = format!("{header}: {cause} in {name}");
    HeaderError { message, record }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Codec;
    use crate::record::{Batch, BatchBuilder};

    /// The markers of a keyless record that lands at offset 845 of `my-orders-3`.
    fn read(header: &str, value: &[u8], partition_count: usize) -> Result<String, String> {
        let name = PartitionName {
            topic: "my-orders".into(),
            index: 3,
        };
        let scope = MarkerScope {
            name: &name,
            partition_count,
            forbidden: None,
        };
        let mut batch = BatchBuilder::new(Codec::None);
        batch.push(0, None, None, &[(header.as_bytes(), Some(value))]);
        let batch = Batch::parse(batch.finish().unwrap()).unwrap();
        let records = batch.records(1000).unwrap();
        let mut markers = Vec::new();
        Marker::collect(
            &records.iter().next().unwrap().unwrap(),
            0,
            &scope,
            &mut markers,
        )
        .and_then(|()| markers.iter().try_for_each(|m| m.check(Offset(845), &name)))
        .map_err(|error| error.to_string())?;
        let value = |marker: &Marker| marker.to_string().split_once('=').unwrap().1.to_owned();
        Ok(markers.iter().map(value).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn values_read_as_people_write_them() {
        for (header, value, expected) in [
            ("Whittle.Purge.Before", &b" \"12\"\r\n"[..], "12"),
            (PURGE_BEFORE, b"SELF", "self"),
            (PURGE_BEFORE, b"\0\0\0\0\0\0\x01\x02", "258"),
            (PURGE_BEFORE, b"00000012", "12"),
            (DELETE, b"17, 20 - 25,\"3-self\"", "17 20-25 3-self"),
            (DELETE, b"my-orders-3@1-my-orders-3@4", "1-4"),
        ] {
            assert_eq!(read(header, value, 1).as_deref(), Ok(expected));
        }
        let guarded = read(DELETE, b"my-orders-3@1-self,self", 4);
        assert_eq!(guarded.as_deref(), Ok("1-self self"));
    }

    #[test]
    fn a_refusal_names_the_header_the_cause_and_the_partition() {
        assert_eq!(
            read(PURGE_BEFORE, b"1200", 1).unwrap_err(),
            "whittle.purge.before: offset 1200 is beyond this record's own offset 845 in my-orders-3"
        );
        for (header, value, partitions, cause) in [
            (PURGE_BEFORE, &b"+1"[..], 1, "not an offset"),
            (PURGE_BEFORE, b"\x1b[2J", 1, "\"\\x1b[2J\" is not"),
            (PURGE_BEFORE, b"\xff", 1, "not text"),
            (PURGE_BEFORE, b"my-orders-2@1", 4, "is for \"my-orders-2\""),
            (DELETE, b"my-orders-3@1,2", 4, "as my-orders-3@2 does"),
            (DELETE, b"1-self", 4, "several partitions"),
            (DELETE, b"self-3", 1, "runs backwards"),
            (DELETE, b"1,", 1, "not an offset or a range"),
            (PURGE_KEY_KEEP, b"0", 1, "not a count"),
            (PURGE_KEY_BEFORE, b"1", 4, "no key"),
            ("whittle.purge", b"1", 1, "no such marker"),
        ] {
            let message = read(header, value, partitions).unwrap_err();
            assert!(
                message.contains(header) && message.contains(cause),
                "{message}"
            );
        }
    }
}
