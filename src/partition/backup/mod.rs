//! A copy of a partition outside any broker.
//!
//! It is made as a replica catches up: the frames that are still needed, a part at a time, and
//! then the state. The state comes last, so whatever is live in it has been sent, and the copy is
//! the partition as of that moment. The next copy goes on from the same cursor.

mod restore;
mod saved_state;

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};

pub use self::saved_state::SavedState;
use super::state::Position;
use super::{Partition, Unavailable};
use crate::model::{LeaderEpoch, LogIndex, Offset};
use crate::storage::{Frame, Seek, StorageError, blob};

/// Frames outside a segment have no salt.
pub const BACKUP_SALT: u32 = 0;

/// How far a copy has come. It is sent and stored, so its fields are a format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackupCursor {
    pub index: LogIndex,
    pub offset: Offset,
    /// Records that had ended by this entry may have been left out, so the state must be as new.
    pub as_of: LogIndex,
    /// Of the entry at `index`. With the next, it shows a log whose history has become another.
    pub epoch: LeaderEpoch,
    /// The index and the append time of the last frame that was sent.
    pub last_frame: (LogIndex, i64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum BackupPart {
    Frames {
        frames: Bytes,
        cursor: BackupCursor,
        log_end: Offset,
        /// With the last part.
        state: Option<Bytes>,
    },
    /// The log is not the one that the cursor came from, as after a repair.
    Diverged,
}

pub fn put_frame(out: &mut Vec<u8>, frame: &Frame) {
    out.put_slice(&frame.header.encode(BACKUP_SALT));
    out.put_slice(&frame.head);
    out.put_slice(&frame.body);
}

impl Partition {
    /// About `part_bytes` of frames. It gives way to producers, unless it `is_at_tail`.
    pub async fn pull_backup(
        &self,
        cursor: BackupCursor,
        part_bytes: usize,
        is_at_tail: bool,
    ) -> Result<BackupPart, Unavailable> {
        self.leader_epoch()?;
        let part = self.gather_part(cursor, part_bytes, is_at_tail).await;
        let part = part.map_err(|error| self.core().complain(error))?;
        self.leader_epoch().map(|_| part)
    }

    async fn gather_part(
        &self,
        mut cursor: BackupCursor,
        part_bytes: usize,
        is_at_tail: bool,
    ) -> Result<BackupPart, StorageError> {
        let (core, reader) = (self.core(), self.reader());
        if !self.continues(&cursor).await? {
            return Ok(BackupPart::Diverged);
        }
        let mut position = Position {
            index: cursor.index,
            offset: cursor.offset,
        };
        let (mut frames, mut state) = (Vec::with_capacity(part_bytes / 8 * 9), None);
        let mut put = |frame: Frame| {
            cursor.last_frame = (frame.header.index, frame.header.append_time_ms);
            put_frame(&mut frames, &frame);
            frame.header.size_bytes()
        };
        if reader
            .gather_needed(&mut position, (part_bytes, is_at_tail), &mut put)
            .await?
        {
            let _between_entries = core.turns.fold().await;
            core.check_open()?;
            if reader
                .gather_needed(&mut position, (part_bytes, true), &mut put)
                .await?
            {
                state = Some(blob::serialize(&reader.state().to_stored(), Vec::new()).into());
            }
        }
        let applied = reader.state().applied;
        Ok(BackupPart::Frames {
            frames: frames.into(),
            cursor: BackupCursor {
                index: position.index,
                offset: position.offset,
                as_of: applied.index,
                epoch: core.log.term_at(position.index).unwrap_or_default(),
                last_frame: cursor.last_frame,
            },
            log_end: applied.offset,
            state,
        })
    }

    async fn continues(&self, cursor: &BackupCursor) -> Result<bool, StorageError> {
        let (log, applied) = (&self.core().log, self.reader().state().applied);
        if cursor.index == LogIndex(0) {
            return Ok(cursor.offset == Offset(0));
        }
        if applied.index < cursor.index.max(cursor.as_of)
            || !(Offset(0)..=applied.offset).contains(&cursor.offset)
            || log.term_at(cursor.index) != Some(cursor.epoch)
        {
            return Ok(false);
        }
        let (index, append_ms) = cursor.last_frame;
        let kept = log.read(Seek::Index(index), 0).await?.next();
        Ok(kept.is_none_or(|it| it.header.index != index || it.header.append_time_ms == append_ms))
    }
}
