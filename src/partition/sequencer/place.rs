//! Sequences a mirror's batches at the offsets that they have, and gaps between them.

use std::rc::Rc;

use super::Sequencer;
use super::ticket::Ticket;
use crate::model::Offset;
use crate::partition::entry::{self, Command};
use crate::partition::{Placing, WriteError};

impl Sequencer {
    /// Gives the end of the log. What it has already is passed over, so a request may be repeated.
    pub async fn place(self: &Rc<Self>, placing: Placing) -> Result<Offset, WriteError> {
        self.require_second_format("whittle mirror")?;
        // Only the fold knows whose the entries in flight are.
        self.catch_up().await?;
        let sequenced = self.in_order(move |this| this.sequence_placing(&placing));
        self.answer(sequenced.await).await
    }

    fn sequence_placing(&self, placing: &Placing) -> Result<(Ticket, Offset), WriteError> {
        let (name, end) = (self.core.name.clone(), self.core.log.accepted().end_offset);
        let mirrored = self.reader.state().lifetimes.mirrored;
        if end > Offset(0) && mirrored.is_none_or(|it| (it.source, it.end) != (placing.source, end))
        {
            return Err(WriteError::NotAMirror(name));
        }
        let straddles = |(batch, _): &(crate::record::Batch, _)| {
            (batch.header.base_offset + 1..=batch.header.last_offset()).contains(&end)
        };
        if placing.offsets.start > end || placing.batches.iter().any(straddles) {
            let offset = placing.offsets.start;
            return Err(WriteError::OutOfRange { name, offset, end });
        }
        let copies = self.copies_needed(false)?;
        if placing.offsets.end > end {
            self.check_room_for(placing.size_bytes(), false, false)?;
            self.sequence_rules()?;
            self.sequence_format_level()?;
        }
        for (batch, missing) in placing
            .batches
            .iter()
            .filter(|it| it.0.header.base_offset >= end)
        {
            self.skip_to(batch.header.base_offset, placing)?;
            let place = self.next_place(batch.header.last_offset_delta as u32 + 1)?;
            self.enqueue(entry::placed_frame(place, batch, (placing.source, missing)));
        }
        self.skip_to(placing.offsets.end, placing)?;
        let end = self.core.log.accepted().end_offset;
        let before = placing.log_start.min(end);
        if before > self.reader.marks().log_start {
            self.sequence_command(&Command::DeleteRecords { before })?;
        }
        Ok((
            Ticket {
                copies,
                ..self.barrier()?
            },
            end,
        ))
    }

    fn skip_to(&self, offset: Offset, placing: &Placing) -> Result<(), WriteError> {
        while let count @ 1.. = offset - self.core.log.accepted().end_offset {
            let place = self.next_place(u32::try_from(count).unwrap_or(u32::MAX))?;
            self.enqueue(entry::gap_frame(place, placing.source));
        }
        Ok(())
    }
}
