//! The real disk: io_uring, `O_DIRECT` and `O_DSYNC`.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use bytes::Bytes;
use glommio::GlommioError;
use glommio::io::{BufferedFile, Directory, DmaFile, OpenOptions};

use super::disk::{Access, Aligned, BLOCK, Disk, File, Io};
use super::{foreign_buffer, freeing};

/// A read of this size is not copied.
const LENT_BYTES: usize = 128 << 10;

pub struct DirectDisk;

impl Disk for DirectDisk {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let mut options = OpenOptions::new();
            options.read(true).write(access != Access::Read);
            options.custom_flags(libc::O_DSYNC).mode(0o600);
            let file = if access == Access::Create {
                options.create(true).truncate(true).dma_open(path).await
            } else {
                // glommio panics if the path goes away while it opens it, as a swept segment's
                // can. The path of a descriptor that we hold cannot.
                let held = BufferedFile::open(path).await.map_err(plain)?;
                let alias = format!("/proc/self/fd/{}", held.as_raw_fd());
                let file = options.dma_open(alias).await;
                held.close().await.map_err(plain)?;
                file
            };
            Ok(Rc::new(file.map_err(plain)?) as Rc<dyn File>)
        })
    }

    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>> {
        blocking(dir, |dir| {
            let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
            let names = fs::read_dir(dir)?.map(|entry| entry.map(name));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            // The store wants them in order, and sorting many would hold the shard.
            names.sort_unstable();
            Ok(names)
        })
    }

    fn create_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        blocking(dir, fs::create_dir_all)
    }

    fn sync_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()> {
        Box::pin(async move {
            // glommio takes no relative path here.
            let dir = Directory::open(std::path::absolute(dir)?)
                .await
                .map_err(plain)?;
            dir.sync().await.map_err(plain)?;
            dir.close().await.map_err(plain)
        })
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        let to = to.to_owned();
        blocking(from, |from| fs::rename(from, to))
    }

    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        blocking(path, |path| freeing::remove(&path))
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(path)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

impl File for DmaFile {
    fn size(&self) -> Io<'_, u64> {
        Box::pin(async { self.file_size().await.map_err(plain) })
    }

    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes> {
        Box::pin(async move {
            if length == 0 {
                return Ok(Bytes::new());
            }
            // glommio's unaligned read would pad a short result with stale bytes.
            let skip = position as usize % BLOCK;
            let blocks = (skip + length).next_multiple_of(BLOCK);
            let read = self.read_at_aligned(position - skip as u64, blocks).await;
            let read = read.map_err(plain)?;
            foreign_buffer::collect();
            if read.len() >= LENT_BYTES {
                let wanted = skip..read.len().min(skip + length);
                return Ok(foreign_buffer::lend(read).slice(wanted));
            }
            let wanted = read.get(skip..read.len().min(skip + length));
            Ok(Bytes::copy_from_slice(wanted.unwrap_or_default()))
        })
    }

    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes> {
        foreign_buffer::collect();
        Box::pin(buffer.lend(move |memory| async move {
            let length = memory.len();
            match self.write_rc_at(memory, position).await.map_err(plain)? {
                written if written == length => Ok(()),
                _ => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
            }
        }))
    }

    fn allocate(&self, size: u64) -> Io<'_, ()> {
        Box::pin(async move { self.pre_allocate(size, false).await.map_err(plain) })
    }

    fn truncate(&self, size: u64) -> Io<'_, ()> {
        Box::pin(async move { DmaFile::truncate(self, size).await.map_err(plain) })
    }

    fn sync(&self) -> Io<'_, ()> {
        Box::pin(async { self.fdatasync().await.map_err(plain) })
    }

    fn has_other_names(&self) -> bool {
        // SAFETY: the descriptor stays open while `self` is borrowed.
        let file = unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) };
        !rustix::fs::fstat(file).is_ok_and(|found| found.st_nlink == 1)
    }
}

fn blocking<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Io<'_, T> {
    Box::pin(async {
        let path = path.to_owned();
        glommio::executor().spawn_blocking(|| call(path)).await
    })
}

/// The system's own error. Callers add the path.
fn plain(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => io::Error::other(other.to_string()),
    }
}
