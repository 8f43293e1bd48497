//! What the subcommands other than `serve` do, and the Kafka client that they share.

pub mod acl;
pub mod backup;
pub mod bench;
pub mod check;
pub mod client;
pub mod cluster;
pub mod connect;
pub mod consume;
pub mod group;
pub mod host;
pub mod inspect;
pub mod interrupt;
pub mod key;
pub mod lists;
pub mod mirror;
pub mod output;
pub mod placement;
pub mod position;
pub mod produce;
pub mod quota;
pub mod topic;
pub mod tune;
pub mod units;
pub mod user;
