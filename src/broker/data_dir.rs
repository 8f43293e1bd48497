//! The data directory: one process has it at a time, and it says whose it is.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::fs::Access;

use crate::cluster::{Identity, METADATA_LOG};
use crate::model::BrokerConfig;
use crate::partition::{directory_name, parse_directory_name};
use crate::runtime::FileSystem;
use crate::storage::witnesses_beside;

/// Locked until it is dropped, or the process ends.
pub struct DataDir {
    /// Absolute.
    pub path: PathBuf,
    /// `None` for a node that has yet to find its cluster.
    pub identity: Option<Identity>,
    _lock: File,
}

impl DataDir {
    /// Creates the directory if there is none.
    pub fn open(config: &BrokerConfig) -> Result<Self> {
        let path = &config.data_dir;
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
        let (file, partitions) = (path.join(Identity::FILE_NAME), partitions_in(&path));
        let identity = match fs::read(&file) {
            Ok(bytes) => Identity::parse(&String::from_utf8_lossy(&bytes))
                .and_then(|identity| check_owner(identity, config).map(Some))
                .map_err(|cause| anyhow!("{file:?} {cause}"))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unusable(error)),
            Err(_) if has_entries(&partitions) || has_entries(&witnesses_beside(&partitions)) => {
                bail!(
                    "{path:?} has partitions but no identity file; \
                 restore that file, or give --data-dir an empty directory"
                )
            }
            Err(_) if config.cluster.is_some() => None,
            Err(_) => {
                let identity = Identity::new(config.node_id);
                identity.write(&path).map_err(unusable)?;
                Some(identity)
            }
        };
        builder.create(&partitions).map_err(unusable)?;
        check_writable(&path).map_err(unusable)?;
        if config.cluster.is_none() {
            witness_lost_metadata(&partitions).map_err(unusable)?;
        }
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
            identity,
            _lock: lock,
        })
    }
}

pub fn partitions_in(data_dir: &Path) -> PathBuf {
    data_dir.join("partitions")
}

fn has_entries(dir: &Path) -> bool {
    dir.read_dir().is_ok_and(|mut all| all.next().is_some())
}

/// A single node's partitions prove that it has had a metadata log, even one with no witness yet.
fn witness_lost_metadata(partitions: &Path) -> io::Result<()> {
    let name = directory_name(METADATA_LOG);
    let is_partition = |entry: fs::DirEntry| {
        let key = entry.file_name().to_str().and_then(parse_directory_name);
        key.is_some_and(|key| key != METADATA_LOG)
    };
    if !has_entries(&partitions.join(&name)) && partitions.read_dir()?.flatten().any(is_partition) {
        let witnesses = witnesses_beside(partitions);
        fs::create_dir_all(&witnesses)?;
        File::create(witnesses.join(name))?;
    }
    Ok(())
}

/// Without writing anything, since a broker must start on a full disk.
fn check_writable(path: &Path) -> io::Result<()> {
    let all = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    Ok(rustix::fs::access(partitions_in(path), all)?)
}

fn check_owner(identity: Identity, config: &BrokerConfig) -> Result<Identity> {
    let (owner, node) = (identity.node, config.node_id);
    ensure!(
        owner == node,
        "belongs to node {owner}, not {node}; start with --node-id {owner}"
    );
    ensure!(
        identity.member.is_none() || config.cluster.is_some(),
        "belongs to a node of a cluster; start with --peers"
    );
    let wanted = config.cluster.as_ref().and_then(|it| it.join.as_ref());
    ensure!(
        wanted.is_none_or(|id| *id == identity.cluster_id),
        "belongs to another cluster than --join names; give --data-dir an empty directory"
    );
    Ok(identity)
}
