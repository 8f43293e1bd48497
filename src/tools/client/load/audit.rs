//! Checks that each producer's records come back from a partition once and in order.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::source::Stamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Findings {
    pub received: u64,
    /// Acknowledged, or followed by a later record, and not received in its place.
    pub missing: u64,
    /// Received again, or after a later record of its producer.
    pub repeated_or_late: u64,
    /// Not written by this run, and so not checked.
    pub foreign: u64,
}

impl std::ops::AddAssign for Findings {
    fn add_assign(&mut self, other: Self) {
        self.received += other.received;
        self.missing = self.missing.saturating_add(other.missing);
        self.repeated_or_late += other.repeated_or_late;
        self.foreign += other.foreign;
    }
}

/// One subscription's account of one partition.
#[derive(Default)]
pub struct Audit {
    /// By run and producer.
    expected: FxHashMap<(u32, u32), u64>,
    pub findings: Findings,
}

impl Audit {
    #[inline]
    pub fn see(&mut self, stamp: Option<Stamp>) {
        let findings = &mut self.findings;
        findings.received += 1;
        let Some(stamp) = stamp else {
            findings.foreign += 1;
            return;
        };
        let expected = self
            .expected
            .entry((stamp.run, stamp.producer))
            .or_default();
        match stamp.sequence.checked_sub(*expected) {
            Some(skipped) => {
                findings.missing = findings.missing.saturating_add(skipped);
                *expected = stamp.sequence.saturating_add(1);
            }
            None => findings.repeated_or_late += 1,
        }
    }

    /// Accounts for the end of a stream, of which the broker acknowledged this many records.
    pub fn close(&mut self, run: u32, producer: u32, acknowledged: u64) {
        let reached = self.expected.get(&(run, producer)).copied();
        self.findings.missing += acknowledged.saturating_sub(reached.unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The missing and the repeated or late, when 4 records were acknowledged.
    fn faults(sequences: &[u64]) -> (u64, u64) {
        let mut audit = Audit::default();
        for &sequence in sequences {
            audit.see(Some(Stamp {
                run: 1,
                producer: 2,
                sequence,
                due_ns: 0,
            }));
        }
        audit.close(1, 2, 4);
        (audit.findings.missing, audit.findings.repeated_or_late)
    }

    #[test]
    fn every_way_to_get_a_stream_wrong_is_found() {
        assert_eq!(faults(&[0, 1, 2, 3]), (0, 0));
        assert_eq!(faults(&[1, 3]), (2, 0));
        assert_eq!(faults(&[0, 1, 2]), (1, 0));
        assert_eq!(faults(&[]), (4, 0));
        assert_eq!(faults(&[0, 1, 1, 2, 3]), (0, 1));
        assert_eq!(faults(&[0, 2, 1, 3]), (1, 1));
    }
}
