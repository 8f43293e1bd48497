//! The file in which a replica keeps its term and its vote.
//!
//! It fits in one sector, so it is overwritten in place. A replica that lacks it, or cannot read
//! it, is *blank*: it may have promised things that it no longer knows of.

use std::path::Path;

use super::stored::StoredVote;
use crate::storage::{Access, Aligned, Context, Log, StorageError, blob};

const FILE_NAME: &str = "vote";
const MAGIC: blob::Magic = b"whit-vot";

/// In the Raft crate's numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Vote {
    pub term: u64,
    pub voted_for: u64,
    /// Until it has caught up with a leader it neither votes nor stands.
    pub is_blank: bool,
}

pub enum Found {
    Vote(Vote),
    Nothing,
    Damage,
}

impl Vote {
    /// Whether `next` keeps what this has promised. A blank replica has promised nothing in its term.
    pub(super) fn allows(self, next: Self) -> bool {
        let is_free = self.voted_for == 0 || self.is_blank;
        next.term > self.term
            || next.term == self.term && (is_free || next.voted_for == self.voted_for)
    }

    pub(super) fn encode(self) -> Vec<u8> {
        blob::encode(MAGIC, &StoredVote::from(self))
    }

    pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<Self, StorageError> {
        blob::decode::<StoredVote>(MAGIC, bytes, path).map(Self::from)
    }

    pub async fn read(log: &Log) -> Result<Found, StorageError> {
        let path = log.dir().join(FILE_NAME);
        let file = match log.store().open(&path, Access::Write).await {
            Err(error) if error.is_not_found() => return Ok(Found::Nothing),
            file => file?,
        };
        // After `kill -9` it may be readable and not yet durable.
        file.sync().await.on("sync", &path)?;
        let bytes = file
            .read(0, crate::storage::BLOCK)
            .await
            .on("read", &path)?;
        match Self::decode(&bytes, &path) {
            Ok(vote) => Ok(Found::Vote(vote)),
            // A crash came between making the file and writing it.
            Err(_) if bytes.iter().all(|&byte| byte == 0) => Ok(Found::Nothing),
            Err(error @ StorageError::Damaged { .. }) => {
                tracing::warn!("{error}; this replica will not vote until it has caught up");
                Ok(Found::Damage)
            }
            Err(error) => Err(error),
        }
    }

    pub async fn write(self, log: &Log, is_first: bool) -> Result<(), StorageError> {
        let (store, path) = (log.store(), log.dir().join(FILE_NAME));
        log.create_dir().await?;
        let access = if is_first {
            Access::Create
        } else {
            Access::Write
        };
        let file = store.open(&path, access).await?;
        let sector = Aligned::of(&self.encode());
        file.write(0, sector).await.on("write", &path)?;
        if is_first {
            store.sync_dir(log.dir()).await?;
        }
        Ok(())
    }
}
