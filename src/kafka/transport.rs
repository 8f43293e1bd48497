//! The byte stream under a connection, and how long a peer may keep it waiting.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::{AsyncRead, AsyncWrite};

use crate::runtime::Socket;

/// A connection's reader and writer run in one task, and each borrows the stream for one poll.
pub type Stream = RefCell<Box<dyn Transport>>;

pub trait Transport: AsyncRead + AsyncWrite + Unpin {
    /// Appends up to `limit` bytes to `buffer`, which has room for them. Gives 0 at the end.
    fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        let filled = buffer.len();
        buffer.resize(filled + limit.min(16 << 10), 0);
        let outcome = Pin::new(self).poll_read(cx, &mut buffer[filled..]);
        let count = match outcome {
            Poll::Ready(Ok(count)) => count,
            _ => 0,
        };
        buffer.truncate(filled + count);
        Poll::Ready(ready!(outcome))
    }
}

impl Transport for Socket {
    fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        Socket::poll_append(self, cx, buffer, limit)
    }
}

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum Close {
    #[error("the client hung up")]
    HungUp,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it was idle for too long")]
    Idle,
    #[error("it stalled in the middle of a {0}")]
    Stalled(&'static str),
    #[error("it was too slow with a {0} while other clients waited for memory")]
    Evicted(&'static str),
    #[error("{0}")]
    Malformed(String),
    /// A refusal that no response can carry.
    #[error("{0}")]
    Refused(String),
    /// The audit trail has the cause.
    #[error("it failed to authenticate")]
    Unauthenticated,
    #[error("the broker is stopping")]
    Stopping,
}

impl Close {
    /// The label in metrics, and whether the log should have a line.
    pub fn reason(&self) -> (&'static str, bool) {
        match self {
            Self::HungUp | Self::Io(_) => ("client", false),
            Self::Idle => ("idle", false),
            Self::Stalled(_) => ("stalled", true),
            Self::Evicted(_) => ("evicted", true),
            Self::Malformed(_) => ("malformed", true),
            Self::Refused(_) => ("refused", true),
            Self::Unauthenticated => ("unauthenticated", false),
            Self::Stopping => ("stopping", false),
        }
    }
}

/// How a request or a response is getting on. Times are uptimes.
pub struct Progress {
    /// When it began, which may be before it was given memory.
    began: Duration,
    /// When it was given memory.
    granted: Duration,
    moved: Duration,
    bytes: usize,
}

impl Progress {
    /// How often a transfer that waits for its peer is looked at.
    pub const CHECK: Duration = Duration::from_millis(500);
    const GRACE: Duration = Duration::from_secs(2);
    const MIN_BYTES_PER_SECOND: f64 = 64.0 * 1024.0;

    pub fn new(began: Duration, now: Duration) -> Self {
        Self {
            began,
            granted: now,
            moved: now,
            bytes: 0,
        }
    }

    pub fn advance(&mut self, bytes: usize, now: Duration) {
        self.bytes += bytes;
        self.moved = now;
    }

    pub fn silence(&self, now: Duration) -> Duration {
        now - self.moved
    }

    /// Whether it should give up its memory if others wait for that.
    pub fn lags(&self, now: Duration) -> bool {
        let held = (now - self.granted).saturating_sub(Self::CHECK);
        let trickles = (self.bytes as f64) < held.as_secs_f64() * Self::MIN_BYTES_PER_SECOND;
        now - self.began >= Self::GRACE && (self.silence(now) >= Self::CHECK || trickles)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transfer_lags_once_its_grace_is_over_if_it_is_silent_or_trickles() {
        let at = Duration::from_millis;
        let mut progress = Progress::new(at(0), at(0));
        assert!(!progress.lags(at(1900)));
        progress.advance(1, at(2900));
        assert!(progress.lags(at(3000)));
        progress.advance(1 << 20, at(3000));
        assert!(!progress.lags(at(3400)));
        assert!(progress.lags(at(3500)));
    }
}
