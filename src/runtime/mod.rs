//! Shards, and the tools that tasks on one shard use to wait for each other.

mod allocator;
#[cfg(test)]
mod alone;
mod async_mutex;
mod budget;
mod deadlines;
mod file_system;
mod io_pool;
mod launch;
mod log_levels;
mod log_limiter;
mod mesh;
mod metrics;
mod net;
mod process;
mod scheduler;
mod shard;
mod signal;
mod stall;
mod wait;

pub use allocator::Allocator;
pub use async_mutex::{AsyncMutex, AsyncMutexGuard};
pub use budget::{Budget, Reservation};
pub use file_system::FileSystem;
pub use io_pool::IoPool;
#[cfg(test)]
pub use launch::on_shards;
pub use launch::{allowed_cores, probe_io_uring, run_shards};
pub use log_levels::{adjustable_filter, log_level, set_log_level};
pub use log_limiter::LogLimiter;
pub use mesh::Call;
pub use metrics::{Counter, Histogram, Report};
pub use net::{Acceptor, Socket, bind};
pub use process::{hold_stop_signals, raise_open_file_limit, stop_requested};
pub use scheduler::{Pacer, Scheduler};
pub use shard::Shard;
pub use signal::Signal;
pub use wait::{off_shard, within};
