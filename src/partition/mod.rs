//! A partition: a log of entries, and the state that is a fold over them.
//!
//! [`Partition`] wires the parts, and its comment says what each does and what may run at once.
//! [`Partitions`] has those of one shard. `validate` and `order` run on a connection's shard.

mod agenda;
mod applier;
mod backup;
mod checkpointer;
mod cleaner;
mod clock;
mod commit;
mod core;
pub mod entry;
mod error;
mod error_codes;
mod handle;
mod inspect;
mod keys;
mod order;
mod placement;
mod reader;
mod replica;
mod sequencer;
mod set;
mod settler;
mod shared;
mod state;
mod turns;
mod validate;

pub use backup::{BACKUP_SALT, BackupCursor, BackupPart, SavedState, put_frame};
pub use cleaner::DryRun;
pub use error::{ReadError, Unavailable, WriteError};
pub use handle::{Partition, PartitionSpec, PartitionStatus, directory_name, parse_directory_name};
pub use inspect::Inspection;
pub use keys::{Forgotten, KeyQuery, KeyRecords};
pub use order::{ProducerOrder, Sent};
pub use placement::Placing;
pub use reader::{FetchQuery, Fetched, TimeQuery};
pub use sequencer::Produced;
pub use set::Partitions;
pub use shared::Resources;
pub use state::{ProducerSummary, Watermarks};
pub use validate::{BatchValidator, MAX_NAMED_RECORDS, Prepared, prepare};
