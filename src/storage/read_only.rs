//! A disk on which recovery can run and change nothing: its tidying is skipped, and writes fail.

use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::disk::{Access, Aligned, Disk, File, Io};

pub struct ReadOnly<T>(pub T);

fn skipped<'a>() -> Io<'a, ()> {
    Box::pin(async { Ok(()) })
}

fn refused<'a, T>() -> Io<'a, T> {
    Box::pin(async { Err(io::ErrorKind::ReadOnlyFilesystem.into()) })
}

impl Disk for ReadOnly<Rc<dyn Disk>> {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        if access == Access::Create {
            return refused();
        }
        Box::pin(async {
            let file = self.0.open(path, Access::Read).await?;
            Ok(Rc::new(ReadOnly(file)) as Rc<dyn File>)
        })
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        self.0.list(dir)
    }

    fn create_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        refused()
    }

    fn sync_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        skipped()
    }

    fn rename<'a>(&'a self, _: &'a Path, _: &'a Path) -> Io<'a, ()> {
        refused()
    }

    fn remove<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        skipped()
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        self.0.free_bytes(path)
    }
}

impl File for ReadOnly<Rc<dyn File>> {
    fn size(&self) -> Io<'_, u64> {
        self.0.size()
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        self.0.read(position, length)
    }

    fn write(&self, _: u64, _: Aligned) -> Io<'_, Bytes> {
        refused()
    }

    fn allocate(&self, _: u64) -> Io<'_, ()> {
        refused()
    }

    fn truncate(&self, _: u64) -> Io<'_, ()> {
        skipped()
    }

    fn sync(&self) -> Io<'_, ()> {
        skipped()
    }
}
