//! A running node's identity file, and the one way to change it.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use super::Identity;
use crate::model::FormatLevel;
use crate::runtime::{AsyncMutex, off_shard};

/// Where the identity is kept.
pub trait IdentityFile {
    /// Replaces it whole, and durably.
    fn write(&self, identity: Identity) -> LocalBoxFuture<'static, io::Result<()>>;
}

/// In this data directory.
impl IdentityFile for PathBuf {
    fn write(&self, identity: Identity) -> LocalBoxFuture<'static, io::Result<()>> {
        let dir = self.clone();
        let explain = move |dir, error: io::Error| {
            let message = format!("cannot write the identity file in {dir:?}: {error}");
            io::Error::new(error.kind(), message)
        };
        Box::pin(off_shard(move || {
            Identity::write(&identity, &dir).map_err(|error| explain(dir, error))
        }))
    }
}

/// A service of shard 0.
pub(super) struct SavedIdentity {
    file: Rc<dyn IdentityFile>,
    /// What the file is known to hold.
    identity: RefCell<Identity>,
    writing: AsyncMutex,
}

impl SavedIdentity {
    pub fn new(file: Rc<dyn IdentityFile>, identity: Identity) -> Rc<Self> {
        Rc::new(Self {
            file,
            identity: RefCell::new(identity),
            writing: AsyncMutex::default(),
        })
    }

    pub fn format(&self) -> FormatLevel {
        self.identity.borrow().format
    }

    pub async fn amend(&self, change: impl FnOnce(&mut Identity)) -> io::Result<()> {
        let _turn = self.writing.lock().await;
        let mut identity = self.identity.borrow().clone();
        change(&mut identity);
        assert!(
            identity.format >= self.format(),
            "a directory's format falls"
        );
        self.file.write(identity.clone()).await?;
        self.identity.replace(identity);
        Ok(())
    }
}
