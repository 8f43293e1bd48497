//! One log on a simulated drive, for the tests of `storage`.

use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use crate::storage::{Frame, FrameHeader, Log, StorageError, Store};
use crate::testing::simulation::{Drive, Executor, Process};

const ROOT: &str = "/data/partitions";
pub const DIR: &str = "/data/partitions/log";

pub struct OneLog {
    executor: Rc<Executor>,
    process: Rc<Process>,
    pub drive: Rc<Drive>,
    pub store: Rc<Store>,
}

impl OneLog {
    pub const MEMORY_BYTES: usize = 1 << 20;

    pub fn new(executor: &Rc<Executor>) -> Self {
        let rig = Self::boot(executor, Drive::new(executor));
        executor.block_on(async {
            rig.store.disk.create_dir(Path::new(ROOT)).await.unwrap();
            for dir in Path::new(ROOT).ancestors() {
                rig.store.sync_dir(dir).await.unwrap();
            }
        });
        rig
    }

    fn boot(executor: &Rc<Executor>, drive: Rc<Drive>) -> Self {
        let process = Process::start(executor);
        Self {
            store: Store::new(
                process.clone(),
                drive.mount(),
                ROOT.into(),
                Self::MEMORY_BYTES,
            ),
            executor: executor.clone(),
            process,
            drive,
        }
    }

    pub fn cut_power(&mut self) {
        self.drive.cut_power();
        self.process.kill();
        *self = Self::boot(&self.executor, self.drive.clone());
    }

    pub fn open(&self) -> Result<Rc<Log>, StorageError> {
        self.open_in(DIR)
    }

    pub fn open_in(&self, dir: &str) -> Result<Rc<Log>, StorageError> {
        let opened = Log::open(self.store.clone(), dir.into());
        self.executor.block_on(opened).map(|(log, _)| log)
    }

    /// Queues a frame with a body of this size.
    pub fn append(&self, log: &Rc<Log>, size_bytes: usize) {
        let header = FrameHeader {
            index: log.accepted().index.next(),
            ..FrameHeader::default()
        };
        let body = vec![1; size_bytes];
        let crc = crc32c::crc32c(&body);
        log.append(Frame::new(header, Bytes::new(), body.into(), crc));
    }

    pub fn write(&self, log: &Rc<Log>, size_bytes: usize) {
        self.append(log, size_bytes);
        self.flush(log);
    }

    pub fn flush(&self, log: &Log) {
        let is_durable = || (log.durable() == log.accepted()).then_some(());
        self.executor.block_on(log.progress.until(is_durable));
    }

    pub fn remove(&self, path: &str) {
        let path = Path::new(path);
        self.executor.block_on(async {
            self.store.remove(path).await.unwrap();
            self.store.sync_dir(path.parent().unwrap()).await.unwrap();
        });
    }
}
