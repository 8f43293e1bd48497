//! What the kernel says of the file system under a path.

use std::io;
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
        let stats = rustix::fs::statfs(path)?;
        Ok(Self {
            total_bytes: stats.f_blocks.saturating_mul(stats.f_frsize as u64),
            usable_bytes: stats.f_bavail.saturating_mul(stats.f_frsize as u64),
            is_memory: stats.f_type == libc::TMPFS_MAGIC,
        })
    }
}
