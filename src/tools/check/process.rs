//! What the kernel allows this very process, found by asking it.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use super::{Row, Status};
use crate::tools::units::format_size;

/// Sets up a ring, since a sysctl, a seccomp filter or a security module may each forbid it.
pub fn io_uring() -> Row {
    // The 120 bytes of `struct io_uring_params`, in which zeroes ask for the defaults.
    let mut parameters = [0u64; 15];
    // SAFETY: the kernel reads and writes only that struct, which outlives the call.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1u32, parameters.as_mut_ptr()) };
    let finding = if ring < 0 {
        (Status::Fail, io::Error::last_os_error().kind().to_string())
    } else {
        // SAFETY: the descriptor is new, and nothing else owns it.
        drop(unsafe { OwnedFd::from_raw_fd(ring as i32) });
        (Status::Ok, "works".into())
    };
    let why = "all I/O uses it; seccomp or kernel.io_uring_disabled may forbid it";
    Row::new("io_uring", "works", why, Some(finding))
}

pub fn locked_memory() -> Row {
    let finding = limit(libc::RLIMIT_MEMLOCK as _).map(|limit| match limit.rlim_cur {
        libc::RLIM_INFINITY => (Status::Ok, "unlimited".into()),
        bytes @ ..0x8_0000 => (Status::Fail, format_size(bytes)),
        bytes => (
            Status::ok_if(bytes >= 8 << 20, Status::Warn),
            format_size(bytes),
        ),
    });
    let why = "rings and their buffers are locked; below 512 KiB no shard starts";
    Row::new("memlock limit", "at least 8 MiB", why, finding)
}

/// Reports the hard limit, to which the broker raises its own.
pub fn open_files() -> Row {
    let finding = limit(libc::RLIMIT_NOFILE as _).map(|limit| {
        let status = Status::ok_if(limit.rlim_max >= 65_536, Status::Warn);
        (status, limit.rlim_max.to_string())
    });
    let why = "each connection and each open segment takes one";
    Row::new("open file limit", "at least 65536", why, finding)
}

fn limit(resource: i32) -> Option<libc::rlimit> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the call writes only to `limit`, which outlives it.
    (unsafe { libc::getrlimit(resource as _, &mut limit) } == 0).then_some(limit)
}
