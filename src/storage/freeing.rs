//! Removes files at once, and frees their space a little at a time, on a thread of its own.
//!
//! Freeing a whole segment in one go keeps the disk from appends for as long as it takes to discard.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

const FREED_AT_ONCE: u64 = 1 << 20;
const RESTS_PER_FREEING: u32 = 3;
/// A disk that takes this long is busy. Appends wait there anyway, and freeing must keep up with them.
const SLOW_FREEING: Duration = Duration::from_millis(5);
/// Each holds a descriptor. Beyond them a file is freed at once.
const MAX_WAITING: usize = 64;

/// Removes a file, or a directory with all that is in it. Succeeds if there is none.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => {
            fs::read_dir(path)?.try_for_each(|entry| remove(&entry?.path()))?;
            fs::remove_dir(path)
        }
        Ok(found) if found.len() > FREED_AT_ONCE => {
            let file = fs::OpenOptions::new().write(true).open(path);
            fs::remove_file(path)?;
            // It may have another name, which a repair or a backup gave it.
            let is_nameless = |it: &fs::File| it.metadata().is_ok_and(|it| it.nlink() == 0);
            if let Some(file) = file.ok().filter(is_nameless) {
                _ = queue().try_send(file);
            }
            Ok(())
        }
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// The process has one, since its shards share the disk.
fn queue() -> &'static SyncSender<fs::File> {
    static QUEUE: OnceLock<SyncSender<fs::File>> = OnceLock::new();
    QUEUE.get_or_init(|| {
        let (sender, files) = sync_channel(MAX_WAITING);
        // Without the thread, each file is freed at once.
        _ = (thread::Builder::new().name("freeing".into())).spawn(move || free_all(&files));
        sender
    })
}

fn free_all(files: &Receiver<fs::File>) {
    for file in files {
        let (mut size, mut step) = (file.metadata().map_or(0, |it| it.len()), FREED_AT_ONCE);
        while size > 0 {
            size = size.saturating_sub(step);
            let started = Instant::now();
            if file.set_len(size).is_err() {
                break;
            }
            match started.elapsed() {
                took if took < SLOW_FREEING => thread::sleep(took * RESTS_PER_FREEING),
                _ => step *= 2,
            }
        }
    }
}
