//! A disk whose segments read as they will once the journals have been replayed.

use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::replay::{self, Entries};
use crate::storage::disk::{Access, Aligned, Disk, File, Io};
use crate::storage::{StorageError, Store};

/// For looking at a stopped broker's directory. The disk under it must be one that changes nothing.
pub struct WithJournals {
    disk: Rc<dyn Disk>,
    entries: Entries,
}

impl WithJournals {
    pub async fn of(store: &Store) -> Result<Self, StorageError> {
        let mut entries = Entries::new();
        for journal in replay::journals(store).await? {
            for (path, some) in replay::read(store, &journal).await? {
                entries.entry(path).or_default().extend(some);
            }
        }
        let disk = store.disk.clone();
        Ok(Self { disk, entries })
    }
}

impl Disk for WithJournals {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let file = self.disk.open(path, access).await?;
            let Some(entries) = self.entries.get(path) else {
                return Ok(file);
            };
            let entries = replay::meant_for(&*file, entries).await?;
            let entries = Vec::from_iter(entries.into_iter().cloned());
            let ends = entries.iter().map(replay::Entry::end);
            let size = ends.fold(file.size().await?, u64::max);
            Ok(Rc::new(Patched {
                file,
                entries,
                size,
            }) as Rc<dyn File>)
        })
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        self.disk.list(dir)
    }

    fn create_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        self.disk.create_dir(dir)
    }

    fn sync_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        self.disk.sync_dir(dir)
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        self.disk.rename(from, to)
    }

    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.disk.remove(path)
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        self.disk.free_bytes(path)
    }
}

struct Patched {
    file: Rc<dyn File>,
    entries: Vec<replay::Entry>,
    size: u64,
}

impl File for Patched {
    fn size(&self) -> Io<'_, u64> {
        Box::pin(async { Ok(self.size) })
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        Box::pin(async move {
            let mut bytes = Vec::from(self.file.read(position, length).await?);
            bytes.resize(length.min(self.size.saturating_sub(position) as usize), 0);
            (self.entries.iter()).for_each(|entry| entry.patch(position, &mut bytes));
            Ok(bytes.into())
        })
    }

    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes> {
        self.file.write(position, buffer)
    }

    fn allocate(&self, size: u64) -> Io<'_, ()> {
        self.file.allocate(size)
    }

    fn truncate(&self, size: u64) -> Io<'_, ()> {
        self.file.truncate(size)
    }

    fn sync(&self) -> Io<'_, ()> {
        self.file.sync()
    }
}
