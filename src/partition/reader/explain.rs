//! Says what became of one offset.
//!
//! The state knows only that a record has ended. Why is found from the entries still on disk.

use super::Reader;
use crate::lifetime::markers_of;
use crate::model::Offset;
use crate::partition::Unavailable;
use crate::partition::entry::{Command, Entry, Head};
use crate::storage::{BackgroundThrottle, Seek, StorageError, StoredFrame};

/// What the entries from an offset on say of it.
#[derive(Default)]
pub struct Evidence {
    /// The record as it is printed, if its bytes are on disk.
    record: Option<String>,
    key: Option<Vec<u8>>,
    is_aborted: bool,
    is_under_ttl: bool,
    /// The first entry that covers it.
    cause: Option<String>,
}

impl Reader {
    /// Reads the log of a running partition.
    pub async fn explain(&self, offset: Offset) -> Result<String, Unavailable> {
        self.leader_epoch()?;
        let (mut evidence, mut seek) = (Evidence::default(), Seek::Offset(offset));
        let (last, mut throttle) = (
            self.done(),
            BackgroundThrottle::new(&self.core.shared.store),
        );
        let search = async {
            loop {
                self.core.check_open()?;
                let mut frames = self
                    .core
                    .log
                    .read(seek, throttle.read_bytes())
                    .await?
                    .peekable();
                if frames.peek().is_none() {
                    return Ok(());
                }
                for frame in frames {
                    evidence.weigh(self, offset, &frame).await?;
                    if evidence.cause.is_some()
                        || self.is_live(offset)
                        || frame.header.index >= last
                    {
                        return Ok(());
                    }
                    seek = Seek::Index(frame.header.index.next());
                    throttle.pace(frame.payload.len()).await;
                }
            }
        };
        search.await.map_err(|error| self.core.complain(error))?;
        // Erasing and hiding would mean little if this showed what has ended.
        let is_stored = evidence.record.is_some();
        let verdict = evidence.verdict(self, offset);
        Ok(match is_stored {
            true => format!("{verdict}\nits bytes are on disk"),
            false => format!("{verdict}\nits bytes are not on disk"),
        })
    }
}

impl Evidence {
    pub fn record(&self) -> Option<&str> {
        self.record.as_deref()
    }

    pub fn verdict(self, reader: &Reader, offset: Offset) -> String {
        let (evidence, state, marks) = (self, reader.state(), reader.marks());
        if offset >= marks.log_end {
            return format!(
                "offset {offset} has not been written: the next is {}",
                marks.log_end
            );
        }
        let has_ttl = evidence.is_under_ttl || state.lifetimes.deadlines.rules().is_some();
        let verdict = match (
            reader.is_live(offset),
            evidence.cause,
            state.lifetimes.rules(),
        ) {
            (true, ..) if evidence.record.is_none() => "is live, but its frame is damaged".into(),
            _ if evidence.is_aborted => "is of an aborted transaction".into(),
            (true, ..) if offset >= marks.last_stable => {
                "is live, and waits for an open transaction".into()
            }
            (true, ..) => "is live".into(),
            (false, Some(cause), _) => format!("was ended by {cause}"),
            _ if offset < state.lifetimes.floor() => {
                "is below the log start, which retention or DeleteRecords moved".into()
            }
            _ if offset < marks.log_start => {
                "is below the log start, which a purge, whittle.ttl or retention moved".into()
            }
            _ if has_ttl => "has expired, or was ended by something else in an entry that has been swept since".into(),
            (false, None, Some(_)) => "was ended by the topic's whittle.keep rule, or by an entry \
                 that has been swept since"
                .into(),
            _ => "was ended by a marker, an expiry, whittle forget or compaction, in an entry that has been swept since"
                .to_owned(),
        };
        format!("offset {offset} {verdict}")
    }

    /// Takes the entries in order.
    pub async fn weigh(
        &mut self,
        reader: &Reader,
        offset: Offset,
        frame: &StoredFrame,
    ) -> Result<(), StorageError> {
        let unreadable = |error| reader.core.unreadable(error);
        let header = &frame.header;
        let is_own = header.offsets().contains(&offset);
        if header.end_offset() <= offset || self.cause.is_some() {
            return Ok(());
        }
        let (batch, Head { markers, ttls, .. }) = match Entry::decode(frame).map_err(unreadable)? {
            Entry::Batch(batch, head) => (batch, head),
            Entry::Command(command) if covers(&command, offset) => {
                self.cause = Some(format!("{command} (entry {})", header.index));
                return Ok(());
            }
            Entry::Gap(_) if is_own => {
                self.cause = Some("the source of a mirror, which had no record there".into());
                return Ok(());
            }
            Entry::Lost if is_own => {
                self.cause = Some("a repair, which found no frame for it".into());
                return Ok(());
            }
            _ => return Ok(()),
        };
        let counts = reader.state().is_committed_data(&batch.header);
        self.is_aborted |= is_own && !counts && !batch.header.control;
        let own_ttl = ttls
            .iter()
            .find(|it| header.base_offset + i64::from(it.record) == offset);
        self.is_under_ttl |= own_ttl.is_some();
        let heeds_tombstones = (reader.state().lifetimes.rules())
            .is_some_and(|it| it.keep.by.key && it.keep.by.header.is_none());
        if !is_own && markers.is_empty() && !heeds_tombstones {
            return Ok(());
        }
        let mut pacer = reader.core.pacer();
        for piece in reader.pieces(&batch, 0).await? {
            for record in piece.map_err(unreadable)?.iter() {
                let record = record.map_err(unreadable)?;
                if record.offset == offset {
                    (self.record, self.key) = (Some(record.to_string()), record.key.map(Vec::from));
                }
                if !counts || self.cause.is_some() {
                    continue;
                }
                let (at, is_same_key) = (
                    record.offset,
                    self.key.is_some() && record.key == self.key.as_deref(),
                );
                let mut own = markers_of(&markers, (at - header.base_offset) as u32).iter();
                let marker = own.find(|marker| {
                    marker.span(header.base_offset).contains(&offset)
                        && (is_same_key || !marker.is_about_key())
                });
                let is_tombstone =
                    heeds_tombstones && is_same_key && at > offset && record.value.is_none();
                self.cause = match marker {
                    Some(marker) => Some(format!("the marker {marker} on offset {at}")),
                    None => is_tombstone.then(|| format!("the tombstone at offset {at}")),
                };
            }
            pacer.pace().await;
        }
        Ok(())
    }
}

fn covers(command: &Command, offset: Offset) -> bool {
    match command {
        Command::DeleteRecords { before: start } | Command::RetainFrom { start } => offset < *start,
        Command::Clean(cleaning) => cleaning.ended.contains(offset),
        Command::Expire(expiry) => offset < expiry.below || expiry.ended.contains(offset),
        Command::Forget(offsets) => offsets.contains(offset),
        _ => false,
    }
}
