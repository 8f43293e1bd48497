//! Kafka's record batches (format 2) and their codecs, without I/O.
//!
//! Input is untrusted: nothing here allocates by a length that it has not checked.

mod batch;
mod builder;
mod checksum;
mod compression;
mod control;
mod header;
mod json;
mod owned;
mod pieces;
mod portable;
mod records;
#[cfg(test)]
mod tests;
mod varint;

pub use batch::{Batch, BatchLimits, Edit, split};
pub use builder::BatchBuilder;
pub use checksum::checksum;
pub use control::{control_outcome, gap_filler, read_transaction_end, transaction_end};
pub use header::BatchHeader;
pub use json::{JsonBytes, JsonRecord, json_line};
pub use owned::OwnedRecord;
pub use pieces::{Pieces, Rewriter};
pub use records::{Record, Records};

/// The most that a batch may inflate to. Stored batches were checked against it on arrival.
pub const MAX_INFLATED_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch has format {0}, and only format 2 is supported")]
    Format(i8),
    #[error("the batch's CRC does not match its content")]
    Checksum,
    #[error("the batch names the unknown codec {0}")]
    UnknownCodec(u16),
    #[error("the batch's codec failed: {0}")]
    Codec(String),
    #[error("the batch inflates to more than {0} bytes")]
    TooLarge(usize),
    #[error("{0} is over {1} bytes, the most that one shard can hold; raise the broker's --memory")]
    Unwieldy(&'static str, usize),
    #[error("{0}")]
    Malformed(&'static str),
}
