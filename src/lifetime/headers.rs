//! The `whittle.*` produce headers: reading them as people write them, and refusing the rest.

use super::condition::{Condition, Subject};
use super::markers::{Action, Marker, Place};
use super::ttl::RecordTtl;
use crate::model::{MarkerPolicy, Offset, PartitionName, Period};
use crate::record::Record;

const PREFIX: &[u8] = b"whittle.";
pub(super) const PURGE_BEFORE: &str = "whittle.purge.before";
pub(super) const PURGE_KEY_BEFORE: &str = "whittle.purge.key.before";
pub(super) const PURGE_KEY_KEEP: &str = "whittle.purge.key.keep";
pub(super) const DELETE: &str = "whittle.delete";
pub const EXPECT_KEY_LAST: &str = "whittle.expect.key.last";
pub(super) const EXPECT_LAST: &str = "whittle.expect.last";
pub(super) const TTL: &str = "whittle.ttl";
const HEADERS: [&str; 7] = [
    PURGE_BEFORE,
    PURGE_KEY_BEFORE,
    PURGE_KEY_KEEP,
    DELETE,
    EXPECT_KEY_LAST,
    EXPECT_LAST,
    TTL,
];

/// Each item of a `whittle.delete` list counts as one, and so does a condition or a time to live.
const MAX_PER_BATCH: usize = 1 << 18;

/// What was taken out of the headers of a batch's records. Each list is in the order of its records.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instructions {
    pub markers: Vec<Marker>,
    pub conditions: Vec<Condition>,
    pub ttls: Vec<RecordTtl>,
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
pub struct HeaderScope<'a> {
    pub name: &'a PartitionName,
    pub partition_count: usize,
    pub is_internal: bool,
    pub policy: MarkerPolicy,
}

#[inline]
pub fn is_marker_header(name: &[u8]) -> bool {
    let prefix = name.get(..PREFIX.len());
    prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(PREFIX))
}

impl Instructions {
    pub const NONE: &Self = &Self {
        markers: Vec::new(),
        conditions: Vec::new(),
        ttls: Vec::new(),
    };

    pub fn len(&self) -> usize {
        self.markers.len() + self.conditions.len() + self.ttls.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn size_bytes(&self) -> usize {
        size_of_val(&self.markers[..])
            + size_of_val(&self.conditions[..])
            + size_of_val(&self.ttls[..])
    }

    /// Adds what is in the headers of `record`, which is number `index` in its batch.
    #[inline]
    pub fn collect(
        &mut self,
        record: &Record,
        index: u32,
        scope: &HeaderScope,
    ) -> Result<(), HeaderError> {
        let mut reader = HeaderReader {
            found: self,
            scope,
            record: index,
            has_key: record.key.is_some(),
            repeats: 0,
        };
        for (name, value) in record.headers().filter(|(name, _)| is_marker_header(name)) {
            let mut known = HEADERS.into_iter();
            let Some(header) = known.find(|it| name.eq_ignore_ascii_case(it.as_bytes())) else {
                let cause = format!("no such marker; there are {}", HEADERS.join(", "));
                return Err(refusal(&quoted(name), &cause, scope.name, index));
            };
            (reader.read(header, value))
                .map_err(|cause| refusal(header, &cause, scope.name, index))?;
        }
        Ok(())
    }
}

/// Reads the headers of one record. An error is the cause of a refusal.
struct HeaderReader<'a> {
    found: &'a mut Instructions,
    scope: &'a HeaderScope<'a>,
    record: u32,
    has_key: bool,
    repeats: usize,
}

impl HeaderReader<'_> {
    fn read(&mut self, header: &str, value: Option<&[u8]>) -> Result<(), String> {
        let (scope, is_condition) = (self.scope, matches!(header, EXPECT_KEY_LAST | EXPECT_LAST));
        if scope.is_internal {
            return Err("an internal topic takes no markers".into());
        }
        if scope.policy == MarkerPolicy::None && !is_condition {
            return Err("whittle.markers.enable is false".into());
        }
        let value = value.ok_or("the header has no value")?;
        let binary = <[u8; 8]>::try_from(value).ok();
        // Only a condition can be -1, and it would be no text.
        let binary = binary.filter(|it| it[0] == 0 || is_condition && *it == [0xff; 8]);
        let binary = binary.map(|bytes| i64::from_be_bytes(bytes).to_string());
        let text = binary.as_deref().or(str::from_utf8(value).ok());
        let text = trim(text.ok_or_else(|| format!("{} is not text", quoted(value)))?);
        match header {
            EXPECT_KEY_LAST => self.add_condition(Subject::Key, text),
            EXPECT_LAST => self.add_condition(Subject::Partition, text),
            TTL => self.add_ttl(text),
            PURGE_KEY_KEEP => match number(text) {
                Some(count @ 1..) => self.add_marker(Action::KeepNewestOfKey(count as u64)),
                _ => Err(format!("{} is not a count of 1 or more", quoted(text))),
            },
            DELETE => text.split(',').try_for_each(|item| {
                let (guarded, rest) = scope.strip_guard(item)?;
                let (first, last) = rest.split_once('-').unwrap_or((rest, rest));
                let unreadable = |_| format!("{} is not an offset or a range", quoted(trim(item)));
                let first = place(first).map_err(unreadable)?;
                let last = place(scope.strip_guard(last)?.1).map_err(unreadable)?;
                scope.require_guard(guarded, [first, last])?;
                self.add_marker(Action::Delete(first, last))
            }),
            _ => {
                let (guarded, rest) = scope.strip_guard(text)?;
                let place = place(rest)?;
                if header == PURGE_KEY_BEFORE {
                    return self.add_marker(Action::PurgeKeyBefore(place));
                }
                scope.require_guard(guarded, [place; 2])?;
                self.add_marker(Action::PurgeBefore(place))
            }
        }
    }

    fn check_room(&self, needs_key: bool) -> Result<(), String> {
        if needs_key && !self.has_key {
            return Err("the record has no key".into());
        }
        if self.found.len() + self.repeats >= MAX_PER_BATCH {
            return Err(format!("a batch may hold {MAX_PER_BATCH} markers at most"));
        }
        Ok(())
    }

    fn add_marker(&mut self, action: Action) -> Result<(), String> {
        let record = self.record;
        let marker = Marker { record, action };
        if self.scope.policy == MarkerPolicy::Key && !marker.is_within_key() {
            let allowed = "key markers, whittle.ttl and whittle.delete=self";
            return Err(format!("whittle.markers.enable=key allows only {allowed}"));
        }
        self.check_room(marker.is_about_key())?;
        match self.found.markers.last() == Some(&marker) {
            true => self.repeats += 1,
            false => self.found.markers.push(marker),
        }
        Ok(())
    }

    fn add_condition(&mut self, subject: Subject, text: &str) -> Result<(), String> {
        let expected = match trim(self.scope.strip_guard(text)?.1) {
            none if none == "-1" || none.eq_ignore_ascii_case("none") => None,
            text => Some(Offset(number(text).ok_or_else(|| {
                format!("{} is not an offset or none", quoted(text))
            })?)),
        };
        self.check_room(subject == Subject::Key)?;
        self.found.conditions.push(Condition {
            record: self.record,
            subject,
            expected,
        });
        Ok(())
    }

    /// Of several on one record, the shortest holds.
    fn add_ttl(&mut self, text: &str) -> Result<(), String> {
        let period = Period::parse(text).map_err(|cause| format!("{} {cause}", quoted(text)))?;
        self.check_room(false)?;
        let record = self.record;
        match self.found.ttls.last_mut() {
            Some(last) if last.record == record => {
                last.period = last.period.min(period);
                self.repeats += 1;
            }
            _ => self.found.ttls.push(RecordTtl { record, period }),
        }
        Ok(())
    }
}

impl HeaderScope<'_> {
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

pub(super) fn refusal(header: &str, cause: &str, name: &PartitionName, record: u32) -> HeaderError {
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
        let scope = HeaderScope {
            name: &name,
            partition_count,
            is_internal: false,
            policy: MarkerPolicy::All,
        };
        let mut batch = BatchBuilder::new(Codec::None);
        batch.push(0, None, None, &[(header.as_bytes(), Some(value))]);
        let batch = Batch::parse(batch.finish().unwrap()).unwrap();
        let records = batch.records(1000).unwrap();
        let mut found = Instructions::default();
        let record = records.iter().next().unwrap().unwrap();
        let check = |marker: &Marker| marker.check(Offset(845), &name);
        (found.collect(&record, 0, &scope))
            .and_then(|()| found.markers.iter().try_for_each(check))
            .map_err(|error| error.to_string())?;
        let markers = found.markers.iter().map(Marker::to_string);
        let conditions = found.conditions.iter().map(Condition::to_string);
        let all = markers.chain(conditions);
        let all = all.chain(found.ttls.iter().map(RecordTtl::to_string));
        let value = |header: String| header.split_once('=').unwrap().1.to_owned();
        Ok(Vec::from_iter(all.map(value)).join(" "))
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
            ("WHITTLE.EXPECT.LAST", b" \"None\"\n", "none"),
            (EXPECT_LAST, b"-1", "none"),
            (EXPECT_LAST, &[0xff; 8], "none"),
            (EXPECT_LAST, b"my-orders-3@41", "41"),
            (TTL, b"\"90 S\"", "90s"),
            (TTL, b"\0\0\0\0\0\0\x03\xe8", "1s"),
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
            (EXPECT_KEY_LAST, b"none", 1, "no key"),
            (EXPECT_LAST, b"self", 1, "not an offset or none"),
            (EXPECT_LAST, b"my-orders-2@1", 4, "is for \"my-orders-2\""),
            (TTL, b"1M", 1, "minutes or months"),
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
