//! A simulated disk: calls take time, finish in any order, hang, fail, and are cut short by crashes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;

use super::Executor;
use super::journal::note;
use super::medium::{self, DirNode, Edit, FileNode, Node, SECTOR};
use crate::storage::{Access, Aligned, BLOCK, Disk, File, Io};

/// A promise that the drive breaks. To the engine that is as if it had left the step out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lie {
    /// As without `O_DSYNC`.
    WritesAreNotDurable,
    DirectoriesAreNotSynced,
    FilesAreNotSynced,
    /// The rename that puts a checkpoint in place does nothing.
    CheckpointsAreSkipped,
}

/// Which calls hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// All that change something, as on a frozen file system.
    Writes,
    Reads,
    All,
}

impl Stall {
    pub fn random(rng: &mut fastrand::Rng) -> Self {
        [Self::Writes, Self::Reads, Self::All][rng.usize(..3)]
    }
}

/// How a call ends.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Completes,
    /// By an error or a crash. It has some of its effect, and none of that is durable.
    CutShort,
}

type Call = Box<dyn FnOnce(Fate, Option<i32>)>;

/// One machine's disk. It outlives the processes that mount it.
pub struct Drive {
    executor: Rc<Executor>,
    root: DirNode,
    rng: RefCell<fastrand::Rng>,
    in_flight: RefCell<BTreeMap<u64, Call>>,
    /// The file and the blocks of each write in flight.
    writing: RefCell<Vec<(FileNode, Range<usize>)>>,
    /// A mount from before the last crash is dead.
    crashes: Cell<u64>,
    calls: Cell<u64>,
    open_files: Cell<usize>,
    /// The chance that a call fails with EIO or ENOSPC.
    pub error_rate: Cell<f64>,
    pub capacity_bytes: Cell<u64>,
    /// It says that no more than this is free, whatever is written or removed.
    pub free_limit_bytes: Cell<u64>,
    /// With the time at which it ends.
    stall: Cell<(Stall, Duration)>,
    /// Most calls take up to this long, and a few take twenty times that.
    pub latency: Cell<Duration>,
    pub lie: Cell<Option<Lie>>,
}

impl Drive {
    /// An empty one, which has only `/` and makes no errors.
    pub fn new(executor: &Rc<Executor>) -> Rc<Self> {
        Rc::new(Self {
            executor: executor.clone(),
            root: DirNode::default(),
            rng: RefCell::new(executor.fork_rng()),
            in_flight: RefCell::default(),
            writing: RefCell::default(),
            crashes: Cell::new(0),
            calls: Cell::new(0),
            open_files: Cell::new(0),
            error_rate: Cell::new(0.0),
            capacity_bytes: Cell::new(1 << 40),
            free_limit_bytes: Cell::new(u64::MAX),
            stall: Cell::new((Stall::All, Duration::ZERO)),
            latency: Cell::new(Duration::from_millis(1)),
            lie: Cell::new(None),
        })
    }

    /// For one process. After the next crash, all its calls fail and change nothing.
    pub fn mount(self: &Rc<Self>) -> Rc<dyn Disk> {
        Rc::new(Mount {
            drive: self.clone(),
            crashes: self.crashes.get(),
        })
    }

    /// As after `kill -9`: calls in flight are cut short, and what was not synced can still be read.
    pub fn abandon(&self) {
        self.crashes.update(|crashes| crashes + 1);
        for call in self.in_flight.take().into_values() {
            call(Fate::CutShort, Some(libc::EIO));
        }
    }

    /// As [`Self::abandon`], and then any part of what was not durable is forgotten.
    pub fn cut_power(&self) {
        self.abandon();
        self.root.borrow_mut().cut_power(&mut self.rng.borrow_mut());
    }

    /// It outlasts a crash.
    pub fn stall(&self, stall: Stall, time: Duration) {
        note(format!("a disk stalls for {time:?}: {stall:?}"));
        self.stall.set((stall, self.executor.now() + time));
    }

    /// Ends its errors, its stall and its lack of room.
    pub fn heal(&self) {
        self.error_rate.set(0.0);
        self.capacity_bytes.set(1 << 40);
        self.free_limit_bytes.set(u64::MAX);
        self.stall.set((Stall::All, Duration::ZERO));
    }

    /// How many calls have been made, so that a crash can be aimed at one.
    pub fn calls(&self) -> u64 {
        self.calls.get()
    }

    pub fn open_files(&self) -> usize {
        self.open_files.get()
    }

    pub fn used_bytes(&self) -> u64 {
        self.root.borrow().used_bytes()
    }

    /// Each file's path and content, less any zeros at its end.
    pub fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let files = self.root.borrow().files(Path::new("/")).into_iter();
        let content = |(path, file): (_, FileNode)| (path, file.borrow().current.front.clone());
        files.map(content).collect()
    }

    pub fn flip_bit(&self, path: &Path, position: usize) {
        let file = self.file(path).expect("a file to damage");
        let bit = self.rng.borrow_mut().u8(..8);
        file.borrow_mut().flip_bit(position, bit);
    }

    fn file(&self, path: &Path) -> io::Result<FileNode> {
        let (dir, name) = medium::place(&self.root, path)?;
        match dir.borrow().current.get(name) {
            Some(Node::File(file)) => Ok(file.clone()),
            Some(Node::Dir(_)) => Err(io::ErrorKind::IsADirectory.into()),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn create(&self, path: &Path) -> io::Result<FileNode> {
        if let Ok(file) = self.file(path) {
            file.borrow_mut().edit(Edit::Truncate(0), false);
            return Ok(file);
        }
        let ((dir, name), file) = (medium::place(&self.root, path)?, FileNode::default());
        let entry = (name, Node::File(file.clone()));
        dir.borrow_mut().relink(None, Some(entry));
        Ok(file)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (source, old) = medium::place(&self.root, from)?;
        let (target, new) = medium::place(&self.root, to)?;
        let node = source.borrow().current.get(old).cloned();
        let entry = Some((new, node.ok_or(io::ErrorKind::NotFound)?));
        if self.lies(Lie::CheckpointsAreSkipped) && new == "checkpoint" {
            return Ok(());
        }
        if Rc::ptr_eq(&source, &target) {
            source.borrow_mut().relink(Some(old), entry);
        } else {
            target.borrow_mut().relink(None, entry);
            source.borrow_mut().relink(Some(old), None);
        }
        Ok(())
    }

    fn write(&self, file: &FileNode, position: usize, bytes: &Bytes, fate: Fate) -> io::Result<()> {
        self.check_room(file, position + bytes.len())?;
        let mut file = file.borrow_mut();
        if fate == Fate::Completes && !self.lies(Lie::WritesAreNotDurable) {
            file.edit(Edit::Write(position, bytes.clone()), true);
            return Ok(());
        }
        let mut rng = self.rng.borrow_mut();
        let share = if fate == Fate::Completes {
            4
        } else {
            rng.u8(..=4)
        };
        for at in (0..bytes.len()).step_by(SECTOR) {
            if rng.u8(..4) < share {
                let sector = bytes.slice(at..at + SECTOR);
                file.edit(Edit::Write(position + at, sector), false);
            }
        }
        Ok(())
    }

    fn check_room(&self, file: &FileNode, size: usize) -> io::Result<()> {
        let growth = size.saturating_sub(file.borrow().current.size.next_multiple_of(BLOCK));
        match growth > 0 && growth as u64 > self.free_bytes() {
            true => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
            false => Ok(()),
        }
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes.get().saturating_sub(self.used_bytes())
    }

    fn lies(&self, lie: Lie) -> bool {
        self.lie.get() == Some(lie)
    }

    /// The call goes on even if nobody waits for it.
    fn submit(self: &Rc<Self>, kind: Stall, call: Call) {
        self.calls.update(|calls| calls + 1);
        let (id, drive, mut rng) = (self.calls(), self.clone(), self.rng.borrow_mut());
        let stall = if rng.u8(..32) == 0 { 20.0 } else { 1.0 };
        let latency = self.latency.get().mul_f64(rng.f64() * stall);
        let (luck, code) = (rng.f64(), [libc::EIO, libc::ENOSPC][rng.usize(..2)]);
        self.in_flight.borrow_mut().insert(id, call);
        self.after_any_stall(kind, latency, move || {
            let call = drive.in_flight.borrow_mut().remove(&id);
            match call {
                Some(call) if luck < drive.error_rate.get() => call(Fate::CutShort, Some(code)),
                Some(call) => call(Fate::Completes, None),
                None => {}
            }
        });
    }

    fn after_any_stall(self: &Rc<Self>, kind: Stall, wait: Duration, end: impl FnOnce() + 'static) {
        let drive = self.clone();
        self.executor.after(wait, move || {
            let (stall, until) = drive.stall.get();
            match [kind, Stall::All].contains(&stall) && drive.executor.now() < until {
                true => drive.after_any_stall(kind, Duration::from_millis(100), end),
                false => end(),
            }
        });
    }
}

#[derive(Clone)]
struct Mount {
    drive: Rc<Drive>,
    crashes: u64,
}

impl Mount {
    fn is_dead(&self) -> bool {
        self.crashes != self.drive.crashes.get()
    }

    /// As on the real disk, nothing is submitted before the first poll.
    fn call<T: 'static>(
        &self,
        kind: Stall,
        effect: impl FnOnce(&Drive, Fate) -> io::Result<T> + 'static,
    ) -> Io<'_, T> {
        let dead = || io::Error::from_raw_os_error(libc::EBADF);
        Box::pin(async move {
            if self.is_dead() {
                return Err(dead());
            }
            let ((answer, answered), drive) = (oneshot::channel(), Rc::downgrade(&self.drive));
            self.drive.submit(
                kind,
                Box::new(move |fate, error| {
                    let result = drive.upgrade().map(|drive| effect(&drive, fate));
                    let error = error.map(|code| Err(io::Error::from_raw_os_error(code)));
                    answer.send(error.or(result)).ok();
                }),
            );
            answered.await.ok().flatten().ok_or_else(dead)?
        })
    }

    /// A call that changes nothing.
    fn look<T: 'static>(&self, look: impl FnOnce(&Drive) -> io::Result<T> + 'static) -> Io<'_, T> {
        self.call(Stall::Reads, |drive, _| look(drive))
    }

    /// A call that either has its whole effect or none, whatever it reports.
    fn atomic<T: 'static>(
        &self,
        effect: impl FnOnce(&Drive) -> io::Result<T> + 'static,
    ) -> Io<'_, T> {
        self.call(Stall::Writes, |drive, fate| {
            let happens = fate == Fate::Completes || drive.rng.borrow_mut().bool();
            match happens {
                true => effect(drive),
                false => Err(io::ErrorKind::Interrupted.into()),
            }
        })
    }
}

impl Disk for Mount {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        let path = path.to_owned();
        let opened = match access {
            Access::Create => self.atomic(move |drive| drive.create(&path)),
            Access::Write => self.atomic(move |drive| drive.file(&path)),
            Access::Read => self.look(move |drive| drive.file(&path)),
        };
        Box::pin(async move {
            let (mount, node) = (self.clone(), opened.await?);
            self.drive.open_files.update(|count| count + 1);
            Ok(Rc::new(Handle {
                mount,
                node,
                access,
            }) as Rc<dyn File>)
        })
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        let dir = dir.to_owned();
        self.look(move |drive| {
            let dir = medium::directory(&drive.root, &dir, false)?;
            let mut names: Vec<_> = dir.borrow().current.keys().cloned().collect();
            drive.rng.borrow_mut().shuffle(&mut names);
            Ok(names)
        })
    }

    fn create_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        let dir = dir.to_owned();
        self.atomic(move |drive| medium::directory(&drive.root, &dir, true).map(drop))
    }

    fn sync_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        let dir = dir.to_owned();
        self.atomic(move |drive| {
            let dir = medium::directory(&drive.root, &dir, false)?;
            if !drive.lies(Lie::DirectoriesAreNotSynced) {
                dir.borrow_mut().sync();
            }
            Ok(())
        })
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.atomic(move |drive| drive.rename(&from, &to))
    }

    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let path = path.to_owned();
        self.atomic(move |drive| {
            if let Ok((dir, name)) = medium::place(&drive.root, &path) {
                dir.borrow_mut().remove(name);
            }
            Ok(())
        })
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        let drive = &self.drive;
        medium::directory(&drive.root, path, false)?;
        Ok(drive.free_bytes().min(drive.free_limit_bytes.get()))
    }
}

struct Handle {
    mount: Mount,
    node: FileNode,
    access: Access,
}

impl Handle {
    fn writable(&self) -> FileNode {
        assert_ne!(self.access, Access::Read, "the file is open for reading");
        self.node.clone()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.mount.drive.open_files.update(|count| count - 1);
    }
}

impl File for Handle {
    fn size(&self) -> Io<'_, u64> {
        let node = self.node.clone();
        self.mount
            .look(move |_| Ok(node.borrow().current.size as u64))
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        let node = self.node.clone();
        self.mount
            .look(move |_| Ok(node.borrow().current.read(position as usize, length)))
    }

    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes> {
        let (node, bytes) = (self.writable(), Bytes::from_owner(buffer.padded()));
        let blocks = position as usize..position as usize + bytes.len();
        assert!(blocks.start.is_multiple_of(BLOCK), "an unaligned write");
        Box::pin(async move {
            let overlaps = |node: &FileNode, blocks: &Range<usize>, other: &(_, Range<_>)| {
                Rc::ptr_eq(node, &other.0)
                    && blocks.start < other.1.end
                    && other.1.start < blocks.end
            };
            if !self.mount.is_dead() {
                let mut writing = self.mount.drive.writing.borrow_mut();
                let is_taken = writing.iter().any(|other| overlaps(&node, &blocks, other));
                assert!(!is_taken, "one block has two writes in flight");
                writing.push((node.clone(), blocks.clone()));
            }
            let write = move |drive: &Drive, fate| {
                let writing = &mut drive.writing.borrow_mut();
                writing.retain(|other| !overlaps(&node, &blocks, other));
                drive
                    .write(&node, blocks.start, &bytes, fate)
                    .map(|()| bytes)
            };
            self.mount.call(Stall::Writes, write).await
        })
    }

    fn allocate(&self, size: u64) -> Io<'_, ()> {
        let node = self.writable();
        self.mount.atomic(move |drive| {
            drive.check_room(&node, size as usize)?;
            node.borrow_mut().edit(Edit::Grow(size as usize), false);
            Ok(())
        })
    }

    fn truncate(&self, size: u64) -> Io<'_, ()> {
        let node = self.writable();
        self.mount.atomic(move |_| {
            node.borrow_mut().edit(Edit::Truncate(size as usize), false);
            Ok(())
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        let node = self.node.clone();
        self.mount.atomic(move |drive| {
            if !drive.lies(Lie::FilesAreNotSynced) {
                node.borrow_mut().sync();
            }
            Ok(())
        })
    }
}
