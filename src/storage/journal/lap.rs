//! One use of one half of a journal: its group commit, and then its write-back and erasure.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_lite::FutureExt as _;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::JournalConfig;
use super::replay::{Entry, MAGIC};
use crate::runtime::Signal;
use crate::storage::{Aligned, BLOCK, Context, File, Segment, StorageError, Store, blob};

const LONGEST_LAP: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(1);
const WRITE_BACKS_AT_ONCE: usize = 64;
const ZEROS_WRITE_BYTES: usize = 512 << 10;
/// The most that an entry takes besides its frames and the name of its file, on disk or in memory.
const ENTRY_BYTES: usize = 64;

/// Frames for the end of a segment.
pub struct Append {
    pub segment: Rc<Segment>,
    pub file: Rc<dyn File>,
    /// What comes before them in their first block.
    pub tail: Bytes,
    pub position: u64,
    pub frames: Bytes,
}

impl Append {
    fn size_bytes(&self) -> usize {
        ENTRY_BYTES + self.segment.path.as_os_str().len() + self.frames.len()
    }
}

type Outcome = Result<(), StorageError>;

pub struct Lap {
    number: u64,
    file: Rc<dyn File>,
    path: PathBuf,
    /// Its half of the file.
    place: Range<usize>,
    state: RefCell<State>,
    changed: Signal,
}

#[derive(Default)]
struct State {
    queue: Vec<(Append, oneshot::Sender<Outcome>)>,
    queued_bytes: usize,
    /// Given to writes, even to those that failed.
    written_bytes: usize,
    segments: Vec<Rc<Segment>>,
    has_ended: bool,
    /// Of the last try to write it back and erase it.
    erasure: Option<Outcome>,
}

impl Lap {
    pub fn start(
        store: &Rc<Store>,
        file: Rc<dyn File>,
        config: JournalConfig,
        half: usize,
        number: u64,
    ) -> Rc<Self> {
        let lap = Rc::new(Self {
            number,
            file,
            path: super::path(store, &config),
            place: half * config.lap_bytes..(half + 1) * config.lap_bytes,
            state: RefCell::default(),
            changed: Signal::default(),
        });
        (store.scheduler).spawn(Box::pin(lap.clone().run(store.clone(), half)));
        lap
    }

    /// Each segment counts for a block, which its backlog holds besides the frames.
    pub fn has_room_for(&self, append: &Append) -> bool {
        let state = self.state.borrow();
        let blocks = state.segments.len() + 2;
        let used = state.written_bytes + state.queued_bytes + blocks * BLOCK;
        !state.has_ended && used + append.size_bytes() <= self.place.len()
    }

    /// Refuses if the next write is large enough already.
    pub fn queue(&self, append: Append) -> Option<impl Future<Output = Outcome> + use<>> {
        let mut state = self.state.borrow_mut();
        if state.queued_bytes > self.place.len() / 4 {
            return None;
        }
        if append.segment.backlog.last_lap.replace(self.number) != self.number {
            state.segments.push(append.segment.clone());
        }
        state.queued_bytes += append.size_bytes();
        let (done, outcome) = oneshot::channel();
        state.queue.push((append, done));
        self.changed.notify();
        Some(async { outcome.await.unwrap_or(Err(StorageError::Closed)) })
    }

    pub fn holds(&self, is_wanted: impl Fn(&Segment) -> bool) -> bool {
        self.state.borrow().segments.iter().any(|it| is_wanted(it))
    }

    /// It takes no more, and still writes what is queued.
    pub fn end(&self) {
        if !std::mem::replace(&mut self.state.borrow_mut().has_ended, true) {
            self.changed.notify();
        }
    }

    pub async fn erased(&self) -> Outcome {
        let erasure = || self.state.borrow().erasure.clone();
        self.changed.until(erasure).await
    }

    async fn run(self: Rc<Self>, store: Rc<Store>, half: usize) {
        let time_limit = async {
            store.scheduler.sleep(LONGEST_LAP).await;
            self.end();
            std::future::pending().await
        };
        time_limit.or(self.commit_until_ended(&store)).await;
        // A log whose write-back fails has acknowledged frames that are only here.
        while let Err(error) = self.erase(&store).await {
            if self.state.borrow().erasure.is_none() {
                tracing::warn!(%error, "cannot empty a journal; trying again each second");
            }
            self.report(Err(error));
            store.scheduler.sleep(RETRY).await;
        }
        store.journal.vacate(&store, half);
        self.report(Ok(()));
    }

    fn report(&self, erasure: Outcome) {
        self.state.borrow_mut().erasure = Some(erasure);
        self.changed.notify();
    }

    async fn commit_until_ended(&self, store: &Store) {
        let has_work = || {
            let state = self.state.borrow();
            let has_work = !state.queue.is_empty();
            (has_work || state.has_ended).then_some(has_work)
        };
        while self.changed.until(has_work).await {
            self.commit(store).await;
        }
    }

    async fn commit(&self, store: &Store) {
        let queue = std::mem::take(&mut self.state.borrow_mut().queue);
        (store.journal).note_writes(queue.len(), store.scheduler.uptime());
        let entries = Vec::from_iter(queue.iter().map(|(append, _)| Entry::of(append)));
        let buffer = Aligned::of(&blob::encode(MAGIC, &entries));
        let size = buffer.as_ref().len().next_multiple_of(BLOCK);
        let position = {
            let mut state = self.state.borrow_mut();
            (state.queued_bytes, state.written_bytes) = (0, state.written_bytes + size);
            self.place.start + state.written_bytes - size
        };
        assert!(position + size <= self.place.end, "a lap stays in its half");
        let written = self.file.write(position as u64, buffer).await;
        let outcome = written.map(drop).on("write", &self.path);
        store.stats.written_bytes.add(size as u64);
        for (append, done) in queue {
            if outcome.is_ok() {
                store.stats.journaled_writes.add(1);
                append.segment.clone().backlog.push(append);
            }
            done.send(outcome.clone()).ok();
        }
    }

    async fn erase(&self, store: &Store) -> Outcome {
        let segments = self.state.borrow().segments.clone();
        // None is dropped after another's error, since its write would stay in flight.
        let outcomes = stream::iter(&segments)
            .map(|segment| segment.write_back(store))
            .buffer_unordered(WRITE_BACKS_AT_ONCE);
        outcomes
            .fold(Ok(()), async |all: Outcome, one| all.and(one))
            .await?;
        let used = self.place.start..self.place.start + self.state.borrow().written_bytes;
        let zeros = write_zeros(store, &*self.file, used);
        zeros.await.on("write", &self.path)
    }
}

pub async fn write_zeros(store: &Store, file: &dyn File, blocks: Range<usize>) -> io::Result<()> {
    let write = async |start: usize| {
        let size = (blocks.end - start).min(ZEROS_WRITE_BYTES);
        let _vacancy = store.cache.vacate(size);
        store.stats.written_bytes.add(size as u64);
        file.write(start as u64, Aligned::new(size)).await.map(drop)
    };
    let writes = blocks.clone().step_by(ZEROS_WRITE_BYTES).map(write);
    join_all(writes).await.into_iter().collect()
}
