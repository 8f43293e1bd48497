//! A disk whose writes, or whose reads of segments, wait for as long as a test says.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use crate::runtime::Signal;
use crate::storage::{Access, Aligned, Disk, File, Io};

#[derive(Default)]
pub struct Gate {
    is_shut: Cell<bool>,
    moved: Signal,
}

impl Gate {
    pub fn shut(&self, is_shut: bool) {
        self.is_shut.set(is_shut);
        self.moved.notify();
    }

    fn before<'a, T: 'a>(&'a self, call: Io<'a, T>) -> Io<'a, T> {
        Box::pin(async {
            let is_open = || (!self.is_shut.get()).then_some(());
            self.moved.until(is_open).await;
            call.await
        })
    }
}

#[derive(Default)]
pub struct Gates {
    pub writes: Gate,
    pub reads: Gate,
}

pub struct StallingDisk(pub Rc<dyn Disk>, pub Rc<Gates>);

struct StallingFile {
    file: Rc<dyn File>,
    gates: Rc<Gates>,
    is_segment: bool,
}

impl Disk for StallingDisk {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            Ok(Rc::new(StallingFile {
                file: self.0.open(path, access).await?,
                gates: self.1.clone(),
                is_segment: path.extension().is_some_and(|it| it == "seg"),
            }) as Rc<dyn File>)
        })
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        self.0.list(dir)
    }

    fn create_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        self.1.writes.before(self.0.create_dir(dir))
    }

    fn sync_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        self.0.sync_dir(dir)
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        self.1.writes.before(self.0.rename(from, to))
    }

    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.1.writes.before(self.0.remove(path))
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        self.0.free_bytes(path)
    }
}

impl File for StallingFile {
    fn size(&self) -> Io<'_, u64> {
        self.file.size()
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        match self.is_segment {
            true => self.gates.reads.before(self.file.read(position, length)),
            false => self.file.read(position, length),
        }
    }

    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes> {
        self.gates.writes.before(self.file.write(position, buffer))
    }

    fn allocate(&self, size: u64) -> Io<'_, ()> {
        self.gates.writes.before(self.file.allocate(size))
    }

    fn truncate(&self, size: u64) -> Io<'_, ()> {
        self.gates.writes.before(self.file.truncate(size))
    }

    fn sync(&self) -> Io<'_, ()> {
        self.file.sync()
    }
}
