//! A disk in memory, and files whose CRCs are made to match whatever they hold. A fuzzer would
//! otherwise never get past a checksum.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;

use crate::storage::checkpoint::{self, Manifest};
use crate::storage::segment::{self, FIRST_FRAME};
use crate::storage::{Access, Aligned, Disk, File, FrameHeader, Io, blob};

/// Each file's path and content.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

pub struct MemoryDisk(RefCell<BTreeMap<PathBuf, Rc<MemoryFile>>>);

#[derive(Default)]
struct MemoryFile(RefCell<Vec<u8>>);

impl MemoryDisk {
    pub fn holding(files: Files) -> Rc<Self> {
        let file = |(path, content)| (path, Rc::new(MemoryFile(RefCell::new(content))));
        Rc::new(Self(RefCell::new(files.into_iter().map(file).collect())))
    }

    pub fn files(&self) -> Files {
        let files = self.0.borrow();
        let files = files.iter();
        Files::from_iter(files.map(|(path, file)| (path.clone(), file.0.borrow().clone())))
    }
}

fn done<'a, T: 'a>(value: T) -> Io<'a, T> {
    Box::pin(ready(Ok(value)))
}

impl Disk for MemoryDisk {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        let mut files = self.0.borrow_mut();
        if access == Access::Create {
            files.insert(path.to_owned(), Rc::default());
        }
        let file = files.get(path).map(|file| file.clone() as Rc<dyn File>);
        Box::pin(ready(file.ok_or(io::ErrorKind::NotFound.into())))
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        let name = |path: &PathBuf| Some(path.strip_prefix(dir).ok()?.to_str()?.to_owned());
        done(self.0.borrow().keys().filter_map(name).collect())
    }

    fn create_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        done(())
    }

    fn sync_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        done(())
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        let mut files = self.0.borrow_mut();
        let moved = files.remove(from).map(|file| (to.to_owned(), file));
        files.extend(moved);
        done(())
    }

    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let mut files = self.0.borrow_mut();
        files.retain(|other, _| !other.starts_with(path));
        done(())
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(1 << 20)
    }
}

impl File for MemoryFile {
    fn size(&self) -> Io<'_, u64> {
        done(self.0.borrow().len() as u64)
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        let content = self.0.borrow();
        let rest = content.get(position as usize..).unwrap_or_default();
        done(Bytes::copy_from_slice(&rest[..length.min(rest.len())]))
    }

    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes> {
        let (mut content, bytes) = (self.0.borrow_mut(), Bytes::from_owner(buffer.padded()));
        let end = position as usize + bytes.len();
        let size = content.len().max(end);
        content.resize(size, 0);
        content[position as usize..end].copy_from_slice(&bytes);
        done(bytes)
    }

    fn allocate(&self, size: u64) -> Io<'_, ()> {
        let size = size.max(self.0.borrow().len() as u64);
        self.truncate(size)
    }

    fn truncate(&self, size: u64) -> Io<'_, ()> {
        self.0.borrow_mut().resize(size as usize, 0);
        done(())
    }

    fn sync(&self) -> Io<'_, ()> {
        done(())
    }
}

/// A segment's file with these frames. Those before `sealed_bytes` get the CRCs that they need.
pub fn segment_file(frames: &[u8], sealed_bytes: usize) -> Vec<u8> {
    const SALT: u32 = 7;
    let mut file = blob::encode(segment::MAGIC, &SALT.to_le_bytes());
    file.resize(FIRST_FRAME as usize, 0);
    file.extend_from_slice(frames);
    let mut at = 0;
    while at < sealed_bytes
        && let Some(mut header) = FrameHeader::decode_unchecked(&frames[at..])
        && let Some(payload) = frames[at..].get(FrameHeader::SIZE..header.size_bytes())
    {
        let (head, body) = payload.split_at(header.head_size as usize);
        (header.head_crc, header.body_crc) = (crc32c::crc32c(head), crc32c::crc32c(body));
        file[FIRST_FRAME as usize + at..][..FrameHeader::SIZE]
            .copy_from_slice(&header.encode(SALT));
        at += header.size_bytes();
    }
    file
}

/// A checkpoint's file, from its manifest followed by its state.
pub fn checkpoint_file(content: &[u8]) -> Vec<u8> {
    match postcard::take_from_bytes::<Manifest>(content) {
        Ok(parts) => blob::encode(checkpoint::MAGIC, &parts),
        Err(_) => content.to_vec(),
    }
}

/// The reverse of [`checkpoint_file`].
pub fn checkpoint_content(file: &[u8]) -> Vec<u8> {
    let parts = blob::decode::<(Manifest, Vec<u8>)>(checkpoint::MAGIC, file, Path::new(""));
    let (manifest, state) = parts.expect("a sound checkpoint");
    [blob::serialize(&manifest, Vec::new()), state].concat()
}
