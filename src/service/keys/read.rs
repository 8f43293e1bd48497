//! A key's records, a page at a time.

use std::fmt;
use std::time::Duration;

use crate::model::{ApiError, Offset};
use crate::partition::KeyQuery;
use crate::protocol::{GetKeyRequest, KeyPage};
use crate::record::OwnedRecord;
use crate::security::Operation;
use crate::service::{Caller, Service, invalid};

const DEFAULT_RECORDS: u32 = 1000;
const MAX_RECORDS: u32 = 10_000;

/// Where a read goes on, and what it was asked for.
#[derive(Debug, PartialEq)]
struct Cursor {
    partition: i32,
    offset: Offset,
    from: Offset,
    last: Option<u64>,
    is_only_partition: bool,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let last = self.last.map(|it| it.to_string()).unwrap_or_default();
        let only = u8::from(self.is_only_partition);
        write!(
            f,
            "{}.{}.{}.{last}.{only}",
            self.partition, self.offset, self.from
        )
    }
}

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        let [partition, offset, from, last, only] = Vec::from_iter(text.splitn(5, '.'))[..] else {
            return None;
        };
        let parse_offset = |text: &str| text.parse().ok().filter(|it| *it >= 0).map(Offset);
        Some(Self {
            partition: partition.parse().ok().filter(|it| *it >= 0)?,
            offset: parse_offset(offset)?,
            from: parse_offset(from)?,
            last: (!last.is_empty()).then(|| last.parse()).transpose().ok()?,
            is_only_partition: ["0", "1"].iter().position(|it| *it == only)? == 1,
        })
    }
}

impl Service {
    /// A page ends after the record that takes it past `max_bytes`.
    pub async fn read_key(
        &self,
        caller: &Caller,
        asked: &GetKeyRequest,
        max_bytes: usize,
    ) -> Result<KeyPage, ApiError> {
        let timeout = Duration::from_millis(asked.timeout_ms);
        let reach = self.reach(caller, Operation::Read, &asked.topic, timeout)?;
        let unreadable = || invalid("the cursor is not one that an answer gave as next");
        let cursor = asked
            .cursor
            .as_deref()
            .map(|it| Cursor::parse(it).ok_or_else(unreadable));
        let cursor = cursor.transpose()?;
        let (named, from, last) = match &cursor {
            Some(it) => (
                it.is_only_partition.then_some(it.partition),
                it.from,
                it.last,
            ),
            None => (asked.partition, Offset(asked.from.unwrap_or(0)), asked.last),
        };
        let limit = asked.limit.unwrap_or(DEFAULT_RECORDS).min(MAX_RECORDS) as usize;
        if from < Offset(0) || last == Some(0) || limit == 0 {
            return Err(invalid(
                "from must be 0 or more, and last and limit 1 or more",
            ));
        }
        let (indexes, mut page) = (reach.indexes(named)?, KeyPage::default());
        let wanted = match indexes.len() {
            1 => Vec::from_iter(indexes),
            _ => {
                page.holders = self.find_key(&reach, indexes, &asked.key).await?;
                Vec::from_iter(page.holders.iter().map(|&(index, _)| index))
            }
        };
        let mut size_bytes = 0;
        for index in wanted {
            let (start, newest_only) = match &cursor {
                Some(cursor) if index < cursor.partition => continue,
                // An offset of 0 stands for a partition that has not been begun.
                Some(cursor) if index == cursor.partition && cursor.offset > Offset(0) => {
                    (cursor.offset, None)
                }
                _ => (from, last),
            };
            let mut next = Some(Offset(0));
            if page.records.len() < limit && size_bytes < max_bytes {
                let query = KeyQuery {
                    key: asked.key.clone(),
                    from: start,
                    last: newest_only,
                    max_records: limit - page.records.len(),
                    max_bytes: max_bytes - size_bytes,
                };
                let found = self.cluster.read_key(reach.partition(index), query).await?;
                page.holders.retain(|&(other, _)| other != index);
                page.holders
                    .extend(found.newest.map(|offset| (index, offset)));
                size_bytes += found
                    .records
                    .iter()
                    .map(OwnedRecord::size_bytes)
                    .sum::<usize>();
                page.records
                    .extend(found.records.into_iter().map(|it| (index, it)));
                next = found.next;
            }
            if let Some(offset) = next {
                let cursor = Cursor {
                    partition: index,
                    offset,
                    from,
                    last,
                    is_only_partition: named.is_some(),
                };
                page.next = Some(cursor.to_string());
                break;
            }
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_reads_back_and_nothing_else_is_one() {
        for text in ["3.41.0..0", "0.7.5.2.1"] {
            assert_eq!(Cursor::parse(text).unwrap().to_string(), text);
        }
        for text in [
            "",
            "3.41",
            "-1.0.0..0",
            "0.-1.0..0",
            "0.0.0.x.0",
            "0.0.0..2",
            "0.0.0..0.0",
        ] {
            assert_eq!(Cursor::parse(text), None, "{text}");
        }
    }
}
