//! What can go wrong on disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StorageError {
    /// The call failed, and may work later.
    #[error("cannot {action} {path:?}: {cause}")]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    /// The file does not hold what was durably written to it.
    #[error("{path:?} is damaged at byte {position}: {cause}")]
    Damaged {
        path: PathBuf,
        position: u64,
        cause: &'static str,
    },
    #[error("{path:?} has format {version}, which needs a later release of whittle")]
    TooNew { path: PathBuf, version: u32 },
    #[error("the log is closed")]
    Closed,
    #[error("the log has been replaced by its leader's, and must be opened again")]
    Replaced,
}

impl StorageError {
    pub fn damaged(path: &Path, position: u64, cause: &'static str) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            position,
            cause,
        }
    }

    /// Whether trying again cannot help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::TooNew { .. })
    }

    /// Whether anything has gone wrong.
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Closed | Self::Replaced)
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    /// For a file that is known to have been there.
    pub fn missing_is_damage(self) -> Self {
        match &self {
            Self::Io { path, .. } if self.is_not_found() => {
                Self::damaged(path, 0, "the file is missing")
            }
            _ => self,
        }
    }
}

/// Says what was being done to which file.
pub trait Context<T> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, StorageError>;
}

impl<T> Context<T> for io::Result<T> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, StorageError> {
        self.map_err(|cause| StorageError::Io {
            action,
            path: path.to_owned(),
            cause: Arc::new(cause),
        })
    }
}
