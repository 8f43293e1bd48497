//! Files and directories, each as it reads now and as a power cut could leave it.
//!
//! Each keeps what was last synced and the changes since. A power cut replays the durable
//! changes and any subset of the others, which is all that `storage::Disk` promises.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;

use crate::storage::BLOCK;

pub const SECTOR: usize = 512;

/// Most of a file is preallocated or padding, so zeros at the end are not held.
#[derive(Clone, Default)]
pub struct Content {
    pub front: Vec<u8>,
    pub size: usize,
}

#[derive(Clone)]
pub enum Edit {
    Write(usize, Bytes),
    Truncate(usize),
    Grow(usize),
}

impl Content {
    pub fn read(&self, position: usize, length: usize) -> Bytes {
        let mut bytes = vec![0; self.size.saturating_sub(position).min(length)];
        let held = self.front.get(position..).unwrap_or_default();
        let count = held.len().min(bytes.len());
        bytes[..count].copy_from_slice(&held[..count]);
        bytes.into()
    }

    fn apply(&mut self, edit: &Edit) {
        match edit {
            Edit::Write(position, bytes) => {
                self.size = self.size.max(position + bytes.len());
                let is_zero = |sector: &&[u8]| *sector == [0; SECTOR];
                let zeros = bytes.rchunks(SECTOR).take_while(is_zero).count() * SECTOR;
                let end = (position + bytes.len() - zeros).max(self.front.len());
                self.front
                    .extend_from_slice(&vec![0; end - self.front.len()]);
                let count = bytes.len().min(end - position);
                self.front[*position..][..count].copy_from_slice(&bytes[..count]);
            }
            Edit::Truncate(size) => {
                self.size = *size;
                self.front.truncate(*size);
            }
            Edit::Grow(size) => self.size = self.size.max(*size),
        }
    }
}

#[derive(Default)]
pub struct Inode {
    pub current: Content,
    synced: Content,
    /// Each with whether it is durable.
    edits: Vec<(Edit, bool)>,
}

impl Inode {
    pub fn edit(&mut self, edit: Edit, is_durable: bool) {
        self.current.apply(&edit);
        self.edits.push((edit, is_durable));
    }

    pub fn sync(&mut self) {
        self.synced = self.current.clone();
        self.edits.clear();
    }

    /// Changes the medium behind the file system's back.
    pub fn flip_bit(&mut self, position: usize, bit: u8) {
        let byte = self.current.read(position, 1)[0] ^ (1 << bit);
        self.edit(Edit::Write(position, vec![byte].into()), true);
    }

    fn cut_power(&mut self, survives: &mut impl FnMut() -> bool) {
        for (edit, is_durable) in self.edits.drain(..) {
            if is_durable || survives() {
                self.synced.apply(&edit);
            }
        }
        self.current = self.synced.clone();
    }
}

pub type FileNode = Rc<RefCell<Inode>>;
pub type DirNode = Rc<RefCell<Directory>>;

#[derive(Clone)]
pub enum Node {
    File(FileNode),
    Dir(DirNode),
}

/// Takes one name out and puts another in, atomically. Either part may be missing.
type Relink = (Option<String>, Option<(String, Node)>);

#[derive(Default)]
pub struct Directory {
    pub current: BTreeMap<String, Node>,
    synced: BTreeMap<String, Node>,
    relinks: Vec<Relink>,
}

impl Directory {
    pub fn relink(&mut self, out: Option<&str>, into: Option<(&str, Node)>) {
        let into = into.map(|(name, node)| (name.to_owned(), node));
        let relink = (out.map(str::to_owned), into);
        apply_relink(&mut self.current, relink.clone());
        self.relinks.push(relink);
    }

    /// Takes a directory's content out first, name by name.
    pub fn remove(&mut self, name: &str) {
        if let Some(Node::Dir(dir)) = self.current.get(name) {
            let names: Vec<_> = dir.borrow().current.keys().cloned().collect();
            names.iter().for_each(|name| dir.borrow_mut().remove(name));
        }
        self.relink(Some(name), None);
    }

    pub fn sync(&mut self) {
        self.synced = self.current.clone();
        self.relinks.clear();
    }

    pub fn cut_power(&mut self, rng: &mut Rng) {
        let share = rng.u8(..=2);
        let mut survives = || rng.u8(..2) < share;
        for relink in self.relinks.drain(..).filter(|_| survives()) {
            apply_relink(&mut self.synced, relink);
        }
        self.current = self.synced.clone();
        for node in self.current.values() {
            let share = rng.u8(..=2);
            match node {
                Node::File(file) => file.borrow_mut().cut_power(&mut || rng.u8(..2) < share),
                Node::Dir(dir) => dir.borrow_mut().cut_power(rng),
            }
        }
    }

    /// Every file below it, in the order of their paths.
    pub fn files(&self, path: &Path) -> Vec<(PathBuf, FileNode)> {
        let below = |(name, node): (&String, &Node)| match node {
            Node::File(file) => vec![(path.join(name), file.clone())],
            Node::Dir(dir) => dir.borrow().files(&path.join(name)),
        };
        self.current.iter().flat_map(below).collect()
    }

    pub fn used_bytes(&self) -> u64 {
        let size = |node: &Node| match node {
            Node::File(file) => file.borrow().current.size.next_multiple_of(BLOCK) as u64,
            Node::Dir(dir) => BLOCK as u64 + dir.borrow().used_bytes(),
        };
        self.current.values().map(size).sum()
    }
}

fn apply_relink(names: &mut BTreeMap<String, Node>, (out, into): Relink) {
    if let Some(name) = out {
        names.remove(&name);
    }
    names.extend(into);
}

/// Follows a path from `root`, and makes the directories on it if `create` says so.
pub fn directory(root: &DirNode, path: &Path, create: bool) -> io::Result<DirNode> {
    let mut dir = root.clone();
    for part in path.components().filter(|&part| part != Component::RootDir) {
        let name = part.as_os_str().to_string_lossy();
        let found = dir.borrow().current.get(&*name).cloned();
        dir = match found {
            Some(Node::Dir(below)) => below,
            Some(Node::File(_)) => return Err(io::ErrorKind::NotADirectory.into()),
            None if create => {
                let below = DirNode::default();
                let entry = (&*name, Node::Dir(below.clone()));
                dir.borrow_mut().relink(None, Some(entry));
                below
            }
            None => return Err(io::ErrorKind::NotFound.into()),
        };
    }
    Ok(dir)
}

/// The directory that holds `path`, and its name there.
pub fn place<'a>(root: &DirNode, path: &'a Path) -> io::Result<(DirNode, &'a str)> {
    let name = path.file_name().and_then(|name| name.to_str());
    let (parent, name) = path.parent().zip(name).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((directory(root, parent, false)?, name))
}
