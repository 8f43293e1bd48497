//! `whittle.expect.key.last` and `whittle.expect.last`, once they have been read.

use std::fmt;

use super::headers::{EXPECT_KEY_LAST, EXPECT_LAST};
use crate::model::Offset;

/// The leader judges it before the batch has a place in the log, so it is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    /// Which record of its batch carried it, from 0.
    pub record: u32,
    pub subject: Subject,
    /// The offset of the subject's newest live record.
    pub expected: Option<Offset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Key,
    Partition,
}

/// A condition that failed.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub struct Conflict {
    pub condition: Condition,
    pub cause: ConflictCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConflictCause {
    Found(Option<Offset>),
    /// What becomes of this record depends on an open transaction.
    InDoubt(Option<Offset>),
    /// It holds, but `first` would drop the record for the one at this offset.
    Duplicate(Offset),
}

struct OrNone(Option<Offset>);

impl fmt::Display for OrNone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(offset) => offset.fmt(f),
            None => f.write_str("none"),
        }
    }
}

impl Condition {
    pub fn header(&self) -> &'static str {
        match self.subject {
            Subject::Key => EXPECT_KEY_LAST,
            Subject::Partition => EXPECT_LAST,
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.header(), OrNone(self.expected))
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (header, expected) = (self.condition.header(), OrNone(self.condition.expected));
        write!(f, "{header}: expected {expected}, ")?;
        match self.cause {
            ConflictCause::Found(found) => write!(f, "found {}", OrNone(found)),
            ConflictCause::InDoubt(found) => write!(
                f,
                "found {}, which is in doubt until a transaction or an earlier record has taken effect",
                OrNone(found)
            ),
            ConflictCause::Duplicate(first) => write!(
                f,
                "but whittle.keep would drop the record as a duplicate of {first}"
            ),
        }
    }
}
