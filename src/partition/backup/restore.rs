//! Makes a single node's partition of a backup's frames and state.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::SavedState;
use crate::model::{LeaderEpoch, LogIndex};
use crate::partition::shared::Shared;
use crate::partition::{Partition, PartitionSpec, Resources, checkpointer, directory_name, entry};
use crate::record::{BatchHeader, Record};
use crate::storage::{Frame, Log, Rewrite, StoredFrame, TermStart, Tip, blob};

impl Partition {
    /// Gives it open, with every transaction that was open aborted. The caller then has it [finish](Self::finish_restore).
    pub async fn restore(
        resources: Resources,
        spec: &PartitionSpec,
        saved: SavedState,
        frames: impl Iterator<Item = Result<StoredFrame>>,
    ) -> Result<Rc<Self>> {
        let (shared, mut state) = (Shared::new(resources), saved.0);
        if state.applied.index > LogIndex(0) {
            let dir = shared.store.root.join(directory_name(spec.key));
            let (log, _) = Log::open(shared.store.clone(), dir).await?;
            log.set_segment_bytes(spec.config.segment_bytes);
            log.create_dir().await?;
            let (mut added, mut aside) = (Vec::new(), Rewrite::new(&log, &[]));
            let (mut tip, mut live_records) = (Tip::default(), 0);
            for frame in frames {
                let frame = in_first_epoch(frame?.into());
                let header = frame.header;
                let follows = header.index > tip.index && header.base_offset >= tip.end_offset;
                ensure!(
                    follows && header.index <= state.applied.index,
                    "its entries are out of order"
                );
                live_records += state.lifetimes.liveness().count_live(header.offsets());
                if !aside.has_room_for(&frame, spec.config.segment_ms) {
                    let full = std::mem::replace(&mut aside, Rewrite::new(&log, &[]));
                    added.extend(full.finish().await?);
                }
                tip = Tip::after(&header);
                aside.push(frame).await?;
            }
            added.extend(aside.finish().await?);
            let all = state.marks().log_start..state.applied.offset;
            ensure!(
                live_records == state.lifetimes.liveness().count_live(all),
                "it lacks records"
            );

            (tip.index, tip.end_offset) = (state.applied.index, state.applied.offset);
            state.leave_cluster();
            let terms = vec![TermStart {
                term: LeaderEpoch(0),
                index: LogIndex(1),
                offset: Default::default(),
            }];
            let state =
                checkpointer::without_key_index(blob::serialize(&state.to_stored(), Vec::new()));
            log.replace(LogIndex(0), &added, (tip, terms), &state)
                .await?;
            log.close().await;
        }
        let partition = Self::open(shared, spec, None).await?;
        // Their coordinator is gone, and the new one gives out other producer ids.
        for it in partition.producers() {
            let aborted = partition.end_transaction(it.producer, false, it.coordinator_epoch);
            aborted.await?;
        }
        Ok(partition)
    }

    /// Shows `visit` each record that is neither a control record nor aborted.
    pub async fn scan_committed(&self, mut visit: impl FnMut(Record)) -> Result<()> {
        let filter = |batch: &BatchHeader, record: Record| {
            if self.reader().state().is_committed_data(batch) {
                visit(record);
            }
        };
        self.scan(Default::default(), filter).await?;
        Ok(())
    }

    pub async fn finish_restore(&self) -> Result<()> {
        let saved = self.save().await;
        self.close().await;
        Ok(saved?)
    }
}

/// A single node has no other, and a client that has seen a later epoch would wait for it.
fn in_first_epoch(mut frame: Frame) -> Frame {
    if std::mem::take(&mut frame.header.term) != LeaderEpoch(0) && frame.header.record_count > 0 {
        return entry::with_batch_epoch(frame);
    }
    frame
}
