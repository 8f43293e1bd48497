//! What the subcommands other than `serve` do, and the Kafka client that they share.

pub mod bench;
pub mod check;
pub mod client;
pub mod connect;
pub mod host;
pub mod inspect;
pub mod lists;
pub mod placement;
pub mod topic;
pub mod tune;
pub mod units;
