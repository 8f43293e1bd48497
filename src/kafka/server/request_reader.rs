//! Reads requests off a connection, each into one buffer of its size, once it has room.

use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt as _;

use super::connection::Connection;
use super::memory::MemoryPermit;
use super::slow_clients::Progress;
use super::transport::{Close, Stream};
use crate::kafka::Server;
use crate::kafka::wire::decode::Head;

/// What a connection may read ahead. No room is reserved for a request until it fills this or is
/// whole, so a client that sends only a size holds nothing.
const STAGE_BYTES: usize = 2 << 10;

pub struct RequestReader<'a> {
    connection: &'a Connection,
    server: &'a Rc<Server>,
    stream: &'a Stream,
    /// Starts at a request's size field.
    stage: Vec<u8>,
}

impl<'a> RequestReader<'a> {
    /// `stage` is what has been read already.
    pub fn new(connection: &'a Connection, stream: &'a Stream, mut stage: Vec<u8>) -> Self {
        stage.reserve_exact(STAGE_BYTES - stage.len());
        Self {
            connection,
            server: &connection.server,
            stream,
            stage,
        }
    }

    pub fn into_staged(self) -> Vec<u8> {
        self.stage
    }

    /// Waits for the start of the next request. `is_quiet` says whether nothing is being answered.
    pub async fn head(&mut self, is_quiet: impl Fn() -> bool) -> Result<Head, Close> {
        let limits = &self.server.config.limits;
        while self.stage.is_empty() {
            if !self.stage_more(limits.idle_timeout).await? && is_quiet() {
                return Err(Close::Idle);
            }
        }
        loop {
            if let Some(head) = Head::parse(&self.stage, limits.max_request_bytes)? {
                return Ok(head);
            }
            self.stage_promptly().await?;
        }
    }

    /// Reads the request that `head` began, without its size field.
    /// `is_alone` says that the connection has no other request under way.
    pub async fn frame(
        &mut self,
        head: &Head,
        is_alone: bool,
    ) -> Result<(Bytes, MemoryPermit), Close> {
        let (size, scheduler) = (head.size, self.server.scheduler());
        let began = scheduler.uptime();
        let staged_end = STAGE_BYTES.min(Head::SIZE_BYTES + size);
        while self.stage.len() < staged_end {
            self.stage_promptly().await?;
        }
        let room = match is_alone && staged_end == Head::SIZE_BYTES + size {
            true => MemoryPermit::Uncounted,
            false => MemoryPermit::reserve(self.server, size).await,
        };
        let mut frame = Vec::with_capacity(size);
        frame.extend_from_slice(&self.stage[Head::SIZE_BYTES..staged_end]);
        self.stage.drain(..staged_end);

        let mut progress = Progress::new(began, scheduler.uptime());
        while frame.len() < size {
            let patience = self.connection.patience();
            let count = append(self.server, self.stream, &mut frame, size, patience).await?;
            let now = scheduler.uptime();
            if count > 0 {
                progress.advance(count, now);
            }
            if progress.silence(now) >= self.server.config.limits.stall_timeout {
                return Err(Close::Stalled("request"));
            }
            if frame.len() < size && progress.lags(now, patience) && room.is_wanted().await {
                return Err(self.connection.evict("request"));
            }
        }
        Ok((frame.into(), room))
    }

    /// Reads a frame that is no request, as SASL's tokens are after SaslHandshake v0.
    pub async fn bare_frame(&mut self, max_size: usize) -> Result<Bytes, Close> {
        let size = loop {
            match self.stage.first_chunk() {
                Some(size) => break u32::from_be_bytes(*size) as usize,
                None => self.stage_promptly().await?,
            }
        };
        if size > max_size {
            return Err(Close::Refused(format!("it sent a token of {size} bytes")));
        }
        let (api, version) = (-1, -1);
        Ok(self.frame(&Head { size, api, version }, true).await?.0)
    }

    /// Resolves if the client goes away. What it sends meanwhile is kept for the next request.
    pub async fn hung_up(&mut self) -> Close {
        while self.stage.len() < STAGE_BYTES {
            if let Err(close) = self.stage_more(Duration::MAX).await {
                return close;
            }
        }
        pending().await
    }

    async fn stage_promptly(&mut self) -> Result<(), Close> {
        let arrived = self.stage_more(self.server.config.limits.stall_timeout);
        arrived
            .await?
            .then_some(())
            .ok_or(Close::Stalled("request"))
    }

    /// Says whether anything came in time.
    async fn stage_more(&mut self, patience: Duration) -> Result<bool, Close> {
        let count = append(
            self.server,
            self.stream,
            &mut self.stage,
            STAGE_BYTES,
            patience,
        );
        Ok(count.await? > 0)
    }
}

/// Reads once, to make `buffer` at most `end` long. Gives 0 if nothing came in time.
async fn append(
    server: &Server,
    stream: &Stream,
    buffer: &mut Vec<u8>,
    end: usize,
    patience: Duration,
) -> Result<usize, Close> {
    let limit = end - buffer.len();
    let read = async {
        match poll_fn(|cx| stream.borrow_mut().poll_append(cx, buffer, limit)).await? {
            0 => Err(Close::HungUp),
            count => Ok(count),
        }
    };
    let timeout = async {
        server.scheduler().sleep(patience).await;
        Ok(0)
    };
    let count = read.or(timeout).await?;
    server.metrics.received_bytes.add(count as u64);
    Ok(count)
}
