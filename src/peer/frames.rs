//! An open connection: frames in both directions, and the watch on a peer that has gone silent.
//!
//! A frame is a 32-bit big-endian length and that many bytes. An empty one is a sign of life.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_lite::FutureExt as _;

use super::stream::{Stream, refusal};
use super::{Formats, Peers, Reach};
use crate::replication::{Envelope, Outbox};
use crate::runtime::{Pacer, Signal};

const TICK: Duration = Duration::from_millis(500);
/// Counted in ticks and not in time, so that a process that was paused does not blame its peers.
const SILENT_TICKS: u32 = 6;
/// Frames up to this size are read together, and larger ones each into a buffer of its own.
const READ_BYTES: usize = 64 << 10;
/// The kernel's limit on one vectored write.
const MAX_SLICES: usize = 1024;

/// What waits to be written to one connection.
#[derive(Default)]
pub struct Queue {
    envelopes: RefCell<Outbox>,
    others: RefCell<Vec<Bytes>>,
    /// What is in `others`, and what the writer has taken and not yet written.
    other_bytes: Cell<usize>,
    filled: Signal,
}

impl Queue {
    pub fn size_bytes(&self) -> usize {
        self.envelopes.borrow().size_bytes() + self.other_bytes.get()
    }

    pub fn push_envelope(&self, envelope: &Envelope) {
        self.envelopes.borrow_mut().push(envelope);
        self.filled.notify();
    }

    /// A request or its reply: the number of the call, then the body.
    pub fn push_call(&self, id: u64, body: &[u8]) {
        let length = (size_of::<u64>() + body.len()) as u32;
        let parts = [&length.to_be_bytes()[..], &id.to_be_bytes(), body];
        self.push(parts.concat().into());
    }

    fn push(&self, frame: Bytes) {
        self.other_bytes.update(|bytes| bytes + frame.len());
        self.others.borrow_mut().push(frame);
        self.filled.notify();
    }

    fn take(&self) -> Option<Vec<Bytes>> {
        let mut envelopes = self.envelopes.borrow_mut();
        let mut parts = envelopes.take();
        let taken: usize = parts.iter().map(Bytes::len).sum();
        self.other_bytes.update(|bytes| bytes + taken);
        parts.append(&mut self.others.borrow_mut());
        parts.retain(|part| !part.is_empty());
        (!parts.is_empty()).then_some(parts)
    }
}

pub fn split_call(mut frame: Bytes) -> io::Result<(u64, Bytes)> {
    let id = frame.try_get_u64();
    Ok((id.map_err(|_| refusal("a call has no number"))?, frame))
}

/// Its reader, its writer and its watch run in one task, and each borrows the stream for one poll.
pub struct Connection<'a> {
    peers: &'a Peers,
    stream: RefCell<Stream>,
    /// What the other node worked with when it connected.
    formats: Formats,
    queue: &'a Queue,
    has_written: Cell<bool>,
    /// The ticks that the reader has been waiting for, if it is.
    silence: Cell<Option<u32>>,
}

impl<'a> Connection<'a> {
    pub fn new(peers: &'a Peers, (stream, formats): (Stream, Formats), queue: &'a Queue) -> Self {
        Self {
            peers,
            stream: RefCell::new(stream),
            formats,
            queue,
            has_written: Cell::new(false),
            silence: Cell::new(None),
        }
    }

    /// Runs until the connection fails. Nothing more is read while `on_frame` waits.
    pub async fn run(
        &self,
        max_frame_bytes: usize,
        on_frame: impl AsyncFnMut(Bytes) -> io::Result<()>,
    ) -> io::Error {
        let reading = self.read(max_frame_bytes, on_frame);
        let Err(error) = self.write().or(reading).or(self.watch()).await;
        error
    }

    /// This node's format may have risen since the handshake.
    fn check_formats(&self) -> io::Result<()> {
        self.peers.formats().check(self.formats).map_err(refusal)
    }

    /// The task runs after those that were ready when it was woken, so one write has all they sent.
    async fn write(&self) -> io::Result<Infallible> {
        let queue = self.queue;
        loop {
            let parts = queue.filled.until(|| queue.take()).await;
            self.check_formats()?;
            for some in parts.chunks(MAX_SLICES) {
                let mut slices: Vec<_> = some.iter().map(|part| IoSlice::new(part)).collect();
                let mut left = &mut slices[..];
                while !left.is_empty() {
                    let written = poll_fn(|cx| {
                        Pin::new(self.stream.borrow_mut().io()).poll_write_vectored(cx, left)
                    });
                    let count = written.await?;
                    if count == 0 {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    IoSlice::advance_slices(&mut left, count);
                    queue.other_bytes.update(|bytes| bytes - count);
                    self.peers.sent_bytes.add(count as u64);
                }
            }
            poll_fn(|cx| Pin::new(self.stream.borrow_mut().io()).poll_flush(cx)).await?;
            self.has_written.set(true);
        }
    }

    async fn read(
        &self,
        max_frame_bytes: usize,
        mut on_frame: impl AsyncFnMut(Bytes) -> io::Result<()>,
    ) -> io::Result<Infallible> {
        let mut buffer = Vec::with_capacity(READ_BYTES);
        let mut pacer = Pacer::new(self.peers.shard.scheduler());
        let mut unpaced_bytes = 0;
        loop {
            self.append(&mut buffer, READ_BYTES).await?;
            let mut rest = &buffer[..];
            while let Some((length, body)) = rest.split_first_chunk() {
                let length = u32::from_be_bytes(*length) as usize;
                if length > max_frame_bytes {
                    return Err(refusal(format!("it sent a frame of {length} bytes")));
                }
                if body.len() < length && length < READ_BYTES / 2 {
                    break;
                }
                let mut frame = Vec::with_capacity(length);
                let (have, after) = body.split_at(length.min(body.len()));
                frame.extend_from_slice(have);
                rest = after;
                while frame.len() < length {
                    self.append(&mut frame, length).await?;
                }
                if length > 0 {
                    self.check_formats()?;
                    on_frame(frame.into()).await?;
                }
                unpaced_bytes += length;
            }
            buffer.drain(..buffer.len() - rest.len());
            // A peer that keeps the socket full must not keep the shard from its disk.
            if unpaced_bytes >= 16 * READ_BYTES {
                unpaced_bytes = 0;
                pacer.pace().await;
            }
        }
    }

    /// Reads at least one byte, and leaves at most `length` in the buffer.
    async fn append(&self, buffer: &mut Vec<u8>, length: usize) -> io::Result<()> {
        let limit = length - buffer.len();
        self.silence.set(Some(0));
        let count = poll_fn(|cx| self.stream.borrow_mut().poll_append(cx, buffer, limit)).await?;
        self.silence.set(None);
        self.peers.received_bytes.add(count as u64);
        match count {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
            _ => Ok(()),
        }
    }

    async fn watch(&self) -> io::Result<Infallible> {
        loop {
            self.peers.shard.scheduler().sleep(TICK).await;
            if !self.has_written.take() && self.queue.size_bytes() == 0 {
                self.queue.push(Bytes::from_static(&[0; 4]));
            }
            self.silence.update(|ticks| ticks.map(|ticks| ticks + 1));
            if self.silence.get() >= Some(SILENT_TICKS) {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "it went silent"));
            }
        }
    }
}
