//! The two ways in which a follower's log gives way to its leader's: its end is cut off, or all
//! after some entry is replaced by what the leader has kept.

use std::rc::Rc;

use super::checkpoint::{self, Manifest};
use super::scan::Scanner;
use super::segment::SegmentId;
use super::{Access, BLOCK, Context, Log, Segment, StorageError, TermStart, Tip};
use crate::model::{LogIndex, Offset};

impl Log {
    /// Durably drops the entries after `keep`, none of which was committed. Nothing may be
    /// appended until it returns. After an error the log must be failed.
    pub async fn cut_after(&self, keep: LogIndex) -> Result<(), StorageError> {
        self.progress
            .until(|| (!self.state.borrow().is_flushing).then_some(()))
            .await;
        let _turn = self.quiet().await;
        self.finish_writer().await;
        self.failure().map_or(Ok(()), Err)?;
        self.store.journal.clear_log(&self.dir).await?;
        // From the back, so that a crash leaves the log's beginning.
        while let Some(last) = self
            .last_segment()
            .filter(|last| last.summary().last_index > keep)
        {
            let summary = last.summary();
            if summary.id.first_index > keep {
                self.swap_last(None, summary.id.first_index.previous(), summary.base_offset);
                last.remove_files(&self.store).await?;
                self.store.sync_dir(&self.dir).await?;
                continue;
            }
            let rest = self.first_part(&last, keep).await?;
            self.swap_last(Some(rest.clone()), keep, rest.summary().end_offset);
            let (path, size) = (&rest.path, rest.summary().size_bytes);
            let file = self.store.open(path, Access::Write).await?;
            // Whole blocks go first. Zeros in the last one, ahead of sound frames, would look like damage.
            for size in [size.next_multiple_of(BLOCK as u64), size] {
                file.truncate(size).await.on("truncate", path)?;
                file.sync().await.on("sync", path)?;
            }
        }
        Ok(())
    }

    fn last_segment(&self) -> Option<Rc<Segment>> {
        self.segments().last().cloned()
    }

    /// The segment as it was when `keep` was its last entry. It is a new value, so that nothing
    /// cached, or being read, of the old one is taken for part of it.
    async fn first_part(
        &self,
        segment: &Segment,
        keep: LogIndex,
    ) -> Result<Rc<Segment>, StorageError> {
        let (summary, stretches) = (segment.summary(), segment.stretches(&self.store).await?);
        let whole = stretches.partition_point(|stretch| stretch.first_index <= keep);
        let (kept, last) = (&stretches[..whole - 1], &stretches[whole - 1]);
        let part = Segment::new(&self.dir, summary.before(kept, last), Some(kept.to_vec()));
        let (file, rest) = (
            segment.file(&self.store, summary.size_bytes).await?,
            last.position..summary.size_bytes,
        );
        let mut scanner = Scanner::new(&self.store, file, &segment.path, summary.salt, rest);
        while part.summary().last_index < keep {
            let cause = "a frame does not match its CRC";
            let frames = scanner.next().await?;
            let mut frames = frames.ok_or(StorageError::damaged(
                &segment.path,
                scanner.rest.start,
                cause,
            ))?;
            part.extend(&frames.take_front(|frame| frame.index <= keep));
        }
        Ok(part)
    }

    fn swap_last(&self, rest: Option<Rc<Segment>>, index: LogIndex, end_offset: Offset) {
        let mut state = self.state.borrow_mut();
        if let Some(old) = state.segments.pop() {
            old.retired.set(true);
        }
        state.in_use.retain(|segment| !segment.retired.get());
        state.last_is_open = rest.is_some();
        state.segments.extend(rest);
        state.terms.retain(|start| start.index <= index);
        let last = state.segments.last().map(|last| last.summary());
        state.durable = Tip {
            index,
            end_offset,
            append_time_ms: last.map_or(0, |last| last.last_append_ms),
        };
        state.accepted = state.durable;
    }

    /// Gives up segments that were written aside. The next checkpoint removes their files.
    pub fn discard(&self, segments: Vec<Rc<Segment>>) {
        self.state.borrow_mut().retired.extend(segments);
    }

    /// Whether the segments divide cleanly after this entry.
    pub fn has_boundary_after(&self, index: LogIndex) -> bool {
        let is_astride = |segment: &Rc<Segment>| {
            (segment.summary().id.first_index..segment.summary().last_index).contains(&index)
        };
        !self.segments().iter().any(is_astride)
    }

    /// Stops the log, and leaves one on disk that has its own segments up to `kept`, then `added`,
    /// and ends at `tip` with this state. No checkpoint may be under way, and the log must not
    /// hold the leader's entry at `tip`.
    pub async fn replace(
        &self,
        kept: LogIndex,
        added: &[Rc<Segment>],
        (tip, terms): (Tip, Vec<TermStart>),
        state: &[u8],
    ) -> Result<(), StorageError> {
        self.fail(StorageError::Replaced);
        let own = self.segments().to_vec();
        let own = own
            .iter()
            .filter(|segment| segment.summary().last_index <= kept);
        let segments: Vec<_> = own.chain(added).cloned().collect();
        let _turn = self.quiet().await;
        self.cut_off_old_bytes().await;
        // Recovery would take these for the new log's next segments. Their entries follow one
        // that conflicts with the leader's, so none of them was committed.
        for name in self.store.list(&self.dir).await?.iter().rev() {
            if SegmentId::parse(name)
                .is_some_and(|id| id.generation == 0 && id.first_index > tip.index)
            {
                self.store.remove(&self.dir.join(name)).await?;
                self.store.sync_dir(&self.dir).await?;
            }
        }
        let manifest = Manifest {
            segments: segments.iter().map(|segment| segment.summary()).collect(),
            open_stretches: None,
            tip,
            applied: tip.index,
            terms,
            swept_through: tip.index,
            last_generation: self.state.borrow().last_generation,
        };
        checkpoint::write(self, &manifest, state).await?;
        for segment in segments {
            segment.save_index(&self.store).await?;
        }
        Ok(())
    }
}
