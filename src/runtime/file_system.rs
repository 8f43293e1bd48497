//! What the kernel says of the file system under a path.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::Path;

pub struct FileSystem {
    pub total_bytes: u64,
    /// What a user who is not root can still write.
    pub usable_bytes: u64,
    /// tmpfs accepts direct I/O and ignores it, and nothing on it outlives the machine's power.
    pub is_memory: bool,
}

impl FileSystem {
    pub fn of(path: &Path) -> io::Result<Self> {
        let (file, mut stats) = (File::open(path)?, MaybeUninit::<libc::statfs>::uninit());
        // SAFETY: the descriptor is open, and `stats` has room for what the call writes.
        if unsafe { libc::fstatfs(file.as_raw_fd(), stats.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call succeeded, so it filled `stats`.
        let stats = unsafe { stats.assume_init() };
        Ok(Self {
            total_bytes: stats.f_blocks.saturating_mul(stats.f_frsize as u64),
            usable_bytes: stats.f_bavail.saturating_mul(stats.f_frsize as u64),
            is_memory: stats.f_type == libc::TMPFS_MAGIC,
        })
    }
}
