//! What the kernel allows this very process, found by asking it.

use rustix::process::{Resource, getrlimit};

use super::{Row, Status};
use crate::runtime::probe_io_uring;
use crate::tools::units::format_size;

/// Sets up a ring, since a sysctl, a seccomp filter or a security module may each forbid it.
pub fn io_uring() -> Row {
    let finding = match probe_io_uring() {
        Ok(()) => (Status::Ok, "works".into()),
        Err(error) => (Status::Fail, error.kind().to_string()),
    };
    let why = "all I/O uses it; seccomp or kernel.io_uring_disabled may forbid it";
    Row::new("io_uring", "works", why, Some(finding))
}

pub fn locked_memory() -> Row {
    let finding = match getrlimit(Resource::Memlock).current {
        None => (Status::Ok, "unlimited".into()),
        Some(bytes @ ..0x8_0000) => (Status::Fail, format_size(bytes)),
        Some(bytes) => (
            Status::ok_if(bytes >= 8 << 20, Status::Warn),
            format_size(bytes),
        ),
    };
    let why = "rings and their buffers are locked; below 512 KiB no shard starts";
    Row::new("memlock limit", "at least 8 MiB", why, Some(finding))
}

/// Reports the hard limit, to which the broker raises its own.
pub fn open_files() -> Row {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let finding = (
        Status::ok_if(limit >= 65_536, Status::Warn),
        limit.to_string(),
    );
    let why = "each connection and each open segment takes one";
    Row::new("open file limit", "at least 65536", why, Some(finding))
}
