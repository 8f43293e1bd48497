//! Tries the data directory's disk, on a file that has no name and so leaves nothing behind.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Row, Status};
use crate::runtime::FileSystem;
use crate::tools::units::format_size;

const BLOCK_BYTES: usize = 4096;
const TRIAL_BYTES: usize = 256 << 20;
const TRIAL_TIME: Duration = Duration::from_secs(3);
const WRITERS: usize = 4;

fn scratch_file(directory: &Path, flags: i32) -> io::Result<File> {
    let path = directory.join(format!(".whittle-check-{}", uuid::Uuid::new_v4()));
    File::create_new(&path)?;
    let file = File::options().write(true).custom_flags(flags).open(&path);
    fs::remove_file(&path)?;
    file
}

/// Some file systems accept `O_DIRECT` and ignore it. Only real direct I/O refuses a write that
/// is not aligned.
///
/// A host that is mounted into a container is often read-only there, and only there.
pub fn direct_io(directory: &Path, is_mounted_host: bool) -> Row {
    use io::ErrorKind::{NotADirectory, NotFound, ReadOnlyFilesystem};
    // The broker asks for direct I/O everywhere but on tmpfs.
    let is_tmpfs = || FileSystem::of(directory).is_ok_and(|it| it.is_memory);
    let refused = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
    let unaligned = scratch_file(directory, libc::O_DIRECT).map(|file| file.write_at(b"x", 1));
    let finding = match unaligned {
        Ok(Err(error)) if refused(&error) => (Status::Ok, "on".into()),
        Ok(Ok(_)) => (Status::Warn, "silently off".into()),
        Err(error) if refused(&error) && is_tmpfs() => (Status::Warn, "off on tmpfs".into()),
        Err(error) if refused(&error) => (Status::Fail, "not supported".into()),
        Err(error) if error.kind() == ReadOnlyFilesystem && !is_mounted_host => {
            (Status::Fail, "read-only".into())
        }
        Err(error) if matches!(error.kind(), NotADirectory | NotFound) => {
            (Status::Fail, "no file can be made".into())
        }
        Ok(Err(error)) | Err(error) => (Status::Warn, format!("unknown: {}", error.kind())),
    };
    let why = "the broker opens its files for it; where it is off, writes wait on the page cache";
    Row::new("direct I/O", "on", why, Some(finding))
}

/// With less than `reserve_bytes`, the broker refuses records.
pub fn free_space(directory: &Path, reserve_bytes: u64) -> Row {
    let finding = space(directory).map(|(free, total)| {
        let percent = (free as f64 * 100.0 / total.max(1) as f64).floor();
        let status = match free < reserve_bytes {
            true => Status::Fail,
            false => Status::ok_if(free >= 10 << 30 && percent >= 10.0, Status::Warn),
        };
        (status, format!("{} ({percent}%)", format_size(free)))
    });
    let why = "a sweep copies before it frees; below min-free-space, records are refused";
    Row::new("free space", "10 GiB and 10%", why, finding)
}

/// The bytes that a user who is not root can still write, and the file system's size.
fn space(directory: &Path) -> Option<(u64, u64)> {
    let found = FileSystem::of(directory).ok()?;
    Some((found.usable_bytes, found.total_bytes))
}

/// Writes as the broker does: directly, with `O_DSYNC`, to preallocated space.
pub fn measure(directory: &Path) -> Result<[Row; 2]> {
    ensure!(
        space(directory).is_none_or(|(free, _)| free >= 4 * TRIAL_BYTES as u64),
        "--disk needs 1 GiB free in {directory:?}"
    );
    let failed = || format!("cannot measure writes in {directory:?}");
    let (median, p99) = latency(directory).with_context(failed)?;
    let bytes_per_second = bandwidth(directory).with_context(failed)?;
    let ms = |time: Duration| time.as_secs_f64() * 1000.0;
    Ok([
        Row::new(
            "durable 4 KiB write",
            "p99 under 2 ms",
            "no produce is acknowledged sooner",
            Some((
                Status::ok_if(ms(p99) < 2.0, Status::Warn),
                format!("p50 {:.2}, p99 {:.2} ms", ms(median), ms(p99)),
            )),
        ),
        Row::new(
            "durable bandwidth",
            "at least 500 MB/s",
            "producers and the cleaner share it (1 MiB writes, 4 at a time)",
            Some((
                Status::ok_if(bytes_per_second >= 500e6, Status::Warn),
                format!("{:.0} MB/s", bytes_per_second / 1e6),
            )),
        ),
    ])
}

fn latency(directory: &Path) -> io::Result<(Duration, Duration)> {
    let file = preallocated(directory, 2000 * BLOCK_BYTES)?;
    let mut times = append(&file, BLOCK_BYTES, 2000)?;
    times.sort();
    Ok((times[times.len() / 2], times[times.len() * 99 / 100]))
}

fn bandwidth(directory: &Path) -> io::Result<f64> {
    const WRITE_BYTES: usize = 1 << 20;
    let files = (0..WRITERS).map(|_| preallocated(directory, TRIAL_BYTES / WRITERS));
    let files = files.collect::<io::Result<Vec<_>>>()?;
    let start = Instant::now();
    let writes = std::thread::scope(|scope| {
        let count = TRIAL_BYTES / WRITERS / WRITE_BYTES;
        let spawn = |file| scope.spawn(move || append(file, WRITE_BYTES, count));
        let writers: Vec<_> = files.iter().map(spawn).collect();
        let counts = writers.into_iter().map(|writer| match writer.join() {
            Ok(times) => times.map(|times| times.len()),
            Err(panic) => std::panic::resume_unwind(panic),
        });
        counts.sum::<io::Result<usize>>()
    })?;
    Ok((writes * WRITE_BYTES) as f64 / start.elapsed().as_secs_f64())
}

fn preallocated(directory: &Path, size_bytes: usize) -> io::Result<File> {
    let file = scratch_file(directory, libc::O_DIRECT | libc::O_DSYNC)?;
    // Where it is not supported the writes allocate instead, as the broker's would.
    let _ = rustix::fs::fallocate(
        &file,
        rustix::fs::FallocateFlags::empty(),
        0,
        size_bytes as u64,
    );
    file.sync_all()?;
    Ok(file)
}

/// Times up to `count` writes, and at least one. They are random, as a disk may compress.
fn append(file: &File, size_bytes: usize, count: usize) -> io::Result<Vec<Duration>> {
    let mut buffer = vec![0; size_bytes + BLOCK_BYTES];
    fastrand::fill(&mut buffer);
    let aligned = &buffer[buffer.as_ptr().align_offset(BLOCK_BYTES)..][..size_bytes];
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || (times.len() < count && start.elapsed() < TRIAL_TIME) {
        let before = Instant::now();
        file.write_all_at(aligned, (times.len() * size_bytes) as u64)?;
        times.push(before.elapsed());
    }
    Ok(times)
}
