//! Brings the copy of one partition up to date, and takes out of it what has ended.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use super::archive::{Archive, Chunk, SavedPartition};
use crate::model::{Offset, PartitionKey, PartitionName};
use crate::partition::{BACKUP_SALT, BackupCursor, BackupPart, SavedState, put_frame};
use crate::protocol::BackupPullRequest;
use crate::storage::Frames;
use crate::tools::client::Client;
use crate::tools::output::note;

/// One ended record has its whole chunk written again.
const CHUNK_BYTES: usize = 16 << 20;

pub struct Copier<'a> {
    pub client: Client,
    pub archive: &'a Archive,
    pub copied_bytes: &'a AtomicU64,
    /// Whether the files that are kept are read, and not only looked for.
    pub verifies: bool,
}

/// The frames of the chunk that is being filled.
#[derive(Default)]
struct Draft {
    parts: Vec<Bytes>,
    size_bytes: usize,
    offsets: Option<(Offset, Offset)>,
    records: u64,
}

impl Draft {
    fn push(&mut self, part: Bytes) -> Result<()> {
        let mut rest = part.clone();
        for header in Frames::take_checked(&mut rest, BACKUP_SALT).headers() {
            let start = self.offsets.map_or(header.base_offset, |it| it.0);
            self.offsets = Some((start, header.end_offset()));
            self.records += u64::from(header.record_count);
        }
        ensure!(
            rest.is_empty(),
            "the broker sent a frame that does not match its CRC"
        );
        self.size_bytes += part.len();
        self.parts.push(part);
        Ok(())
    }

    fn finish(&mut self, archive: &Archive) -> Result<Option<Chunk>> {
        let Self {
            parts,
            offsets,
            records,
            ..
        } = std::mem::take(self);
        let chunk = |(start, end)| {
            Ok(Chunk {
                file: archive.write(&parts)?,
                start,
                end,
                records,
            })
        };
        offsets.map(chunk).transpose()
    }
}

impl Copier<'_> {
    /// `None` if its topic has been deleted meanwhile. No file of the `old` copy is changed.
    pub fn copy(
        &mut self,
        key: PartitionKey,
        name: &PartitionName,
        old: Option<&SavedPartition>,
    ) -> Result<Option<SavedPartition>> {
        let mut old = old.filter(|old| {
            let is_whole = |file| {
                self.archive.has(file) && (!self.verifies || self.archive.read(file).is_ok())
            };
            let is_sound = is_whole(old.state) && old.chunks.iter().all(|it| is_whole(it.file));
            if !is_sound {
                note(format_args!(
                    "a file of {name} in the backup is missing or damaged, so it is copied anew"
                ));
            }
            is_sound
        });
        let mut chunks = old.map(|it| it.chunks.clone()).unwrap_or_default();
        let mut request = BackupPullRequest {
            partition: key,
            cursor: old.map(|it| it.cursor).unwrap_or_default(),
            is_at_tail: false,
        };
        let (mut draft, mut leader, mut first_end) = (Draft::default(), None, None);
        let state = loop {
            match self.client.pull_backup(name, &mut leader, &request)? {
                None => return Ok(None),
                Some(BackupPart::Diverged) => {
                    note(format_args!(
                        "{name} has lost entries since it was last copied, so it is copied anew"
                    ));
                    (old, chunks, draft, request.cursor) =
                        (None, Vec::new(), Draft::default(), BackupCursor::default());
                }
                Some(BackupPart::Frames {
                    frames,
                    cursor,
                    log_end,
                    state,
                }) => {
                    self.copied_bytes
                        .fetch_add(frames.len() as u64, Ordering::Relaxed);
                    draft.push(frames)?;
                    if draft.size_bytes >= CHUNK_BYTES || state.is_some() {
                        chunks.extend(draft.finish(self.archive)?);
                    }
                    request.is_at_tail = cursor.offset >= *first_end.get_or_insert(log_end);
                    request.cursor = cursor;
                    if let Some(state) = state {
                        break state;
                    }
                }
            }
        };
        if let Some(old) = old.filter(|old| old.cursor.index == request.cursor.index) {
            return Ok(Some(old.clone()));
        }
        let saved = SavedState::read(&state)
            .context("the broker is newer than this whittle; run its version")?;
        Ok(Some(SavedPartition {
            key,
            cursor: request.cursor,
            live_records: saved.live_records(),
            chunks: self.sweep(chunks, &saved)?,
            state: self.archive.write(&[state])?,
        }))
    }

    /// Writes again the chunks that hold an ended record, and joins small ones.
    fn sweep(&self, chunks: Vec<Chunk>, state: &SavedState) -> Result<Vec<Chunk>> {
        let is_small = |chunk: &Chunk| chunk.file.size < CHUNK_BYTES as u64 / 16;
        let (mut swept, mut draft) = (Vec::new(), Draft::default());
        for (n, chunk) in chunks.iter().enumerate() {
            let needed = state.count_needed(chunk.start..chunk.end);
            let has_small_neighbour =
                draft.offsets.is_some() || chunks.get(n + 1).is_some_and(is_small);
            if needed >= chunk.records && !(is_small(chunk) && has_small_neighbour) {
                swept.extend(draft.finish(self.archive)?);
                swept.push(*chunk);
                continue;
            }
            let mut survivors = Vec::new();
            let frames = self.archive.read_frames(chunk.file);
            for frame in
                frames.context("run the backup with --verify to copy that partition anew")?
            {
                state
                    .sift(frame)?
                    .inspect(|frame| put_frame(&mut survivors, frame));
            }
            draft.push(survivors.into())?;
            if draft.size_bytes >= CHUNK_BYTES {
                swept.extend(draft.finish(self.archive)?);
            }
        }
        swept.extend(draft.finish(self.archive)?);
        Ok(swept)
    }
}
