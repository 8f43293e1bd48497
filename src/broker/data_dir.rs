//! The data directory: one process has it at a time, and it says whose it is.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use crate::model::NodeId;
use crate::runtime::FileSystem;

const IDENTITY: &str = "identity";
const MAGIC: &str = "whittle data directory, format ";
const FORMAT: &str = "1";

/// Locked until it is dropped, or the process ends.
pub struct DataDir {
    /// Absolute.
    pub path: PathBuf,
    pub cluster_id: String,
    _lock: File,
}

impl DataDir {
    /// Creates the directory if there is none.
    pub fn open(path: &Path, node: NodeId) -> Result<Self> {
        let unusable = |error: io::Error| {
            anyhow!(
                "cannot use the data directory {path:?}: {error}; \
                 give --data-dir a directory that this user can write"
            )
        };
        let path = std::path::absolute(path).map_err(unusable)?;
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700);
        builder.create(&path).map_err(unusable)?;
        let lock = File::open(&path).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
            Err(TryLockError::WouldBlock) => bail!(
                "the data directory {path:?} is in use by another process; \
                 stop that one, or give --data-dir another directory"
            ),
        }
        let (identity, partitions) = (path.join(IDENTITY), partitions_in(&path));
        let cluster_id = match fs::read(&identity) {
            Ok(bytes) => read_identity(&String::from_utf8_lossy(&bytes), node)
                .map_err(|cause| anyhow!("{identity:?} {cause}"))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unusable(error)),
            Err(_) if partitions.exists() => bail!(
                "{path:?} has partitions but no {IDENTITY} file; \
                 restore that file, or give --data-dir an empty directory"
            ),
            Err(_) => write_identity(&path, node).map_err(unusable)?,
        };
        builder.create(&partitions).map_err(unusable)?;
        check_writable(&path).map_err(unusable)?;
        // The directory's own name must be durable too, and so must any parent that was just made.
        lock.sync_all().map_err(unusable)?;
        for parent in path.ancestors().skip(1).flat_map(File::open) {
            // A read-only file system refuses, and holds nothing new.
            drop(parent.sync_all());
        }
        if FileSystem::of(&path).map_err(unusable)?.is_memory {
            tracing::warn!(
                "{path:?} is on tmpfs: direct I/O is off, and records will not survive a power cut"
            );
        }
        Ok(Self {
            path,
            cluster_id,
            _lock: lock,
        })
    }
}

pub fn partitions_in(data_dir: &Path) -> PathBuf {
    data_dir.join("partitions")
}

/// Without writing anything, since a broker must start on a full disk.
fn check_writable(path: &Path) -> io::Result<()> {
    use std::os::unix::ffi::OsStringExt;
    let path = std::ffi::CString::new(partitions_in(path).into_os_string().into_vec())?;
    // SAFETY: the path ends in a NUL.
    match unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK | libc::X_OK) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Gives the cluster's id.
fn read_identity(text: &str, node: NodeId) -> Result<String> {
    let field = |prefix| text.lines().find_map(|line| line.strip_prefix(prefix));
    let damaged = || anyhow!("is damaged, or is not whittle's; restore it from a backup");
    let format = field(MAGIC).ok_or_else(damaged)?;
    ensure!(
        format == FORMAT,
        "has format {format:?}, and this whittle reads format {FORMAT}; run a newer one"
    );
    let owner = field("node.id=").and_then(|id| id.parse().ok());
    let owner = NodeId(owner.ok_or_else(damaged)?);
    ensure!(
        owner == node,
        "belongs to node {owner}, not {node}; start with --node-id {owner}"
    );
    Ok(field("cluster.id=").ok_or_else(damaged)?.to_owned())
}

fn write_identity(path: &Path, node: NodeId) -> io::Result<String> {
    let new_id = || BASE64_URL_SAFE_NO_PAD.encode(uuid::Uuid::new_v4());
    let mut cluster_id = new_id();
    // A tool would take it for a flag.
    while cluster_id.starts_with('-') {
        cluster_id = new_id();
    }
    let temporary = path.join(IDENTITY).with_extension("new");
    let mut file = File::create(&temporary)?;
    file.write_all(
        format!("{MAGIC}{FORMAT}\ncluster.id={cluster_id}\nnode.id={node}\n").as_bytes(),
    )?;
    file.sync_all()?;
    fs::rename(temporary, path.join(IDENTITY))?;
    File::open(path)?.sync_all()?;
    Ok(cluster_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_is_read_only_by_its_own_node_and_format() {
        let stored = "whittle data directory, format 1\ncluster.id=abc\nnode.id=7\n";
        assert_eq!(read_identity(stored, NodeId(7)).unwrap(), "abc");
        for (text, expected) in [
            (stored, "start with --node-id 7"),
            (&stored.replace("format 1", "format 2"), "run a newer one"),
            ("", "is damaged"),
        ] {
            let error = read_identity(text, NodeId(1)).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
