//! Keeps a read from serving a record whose expiry is overdue.
//!
//! Only the log hides a record, so that a clock which is slower revives nothing. A reader waits for it.

use std::time::Duration;

use super::Reader;
use crate::partition::Unavailable;
use crate::runtime::within;

/// After a tick's time. With the tick's own length and the read, that makes under a second.
const GRACE_MS: i64 = 600;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

impl Reader {
    #[inline]
    pub fn is_expiry_overdue(&self) -> bool {
        let next_ms = self.state().next_expiry_ms();
        next_ms.is_some_and(|next_ms| self.core.clock().has_passed(next_ms, GRACE_MS))
    }

    /// Says whether nothing is overdue any more. It gives up after a while, and with the lead.
    pub async fn await_expiry(&self) -> bool {
        if self.is_expiry_overdue() {
            self.core.agenda.look_again();
            let is_over = || {
                let has_lead = self.core.commit.writing_epoch(self.done()).is_some()
                    || self.leader_epoch().is_ok();
                (!self.is_expiry_overdue() || !has_lead || self.core.check_open().is_err())
                    .then_some(())
            };
            within(
                self.core.scheduler(),
                LONGEST_WAIT,
                self.core.changed.until(is_over),
            )
            .await;
        }
        !self.is_expiry_overdue()
    }

    /// For a read that cannot answer with less.
    pub async fn require_expiry(&self) -> Result<(), Unavailable> {
        let is_up_to_date = self.await_expiry().await;
        self.leader_epoch()?;
        match is_up_to_date {
            true => Ok(()),
            false => Err(Unavailable::Expiring(self.core.name.clone())),
        }
    }
}
