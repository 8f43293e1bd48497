//! The byte stream under a connection, and the reasons for which it ends.

use std::cell::RefCell;
use std::io;
use std::net::TcpStream;
use std::pin::Pin;
use std::task::{Context, Poll};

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
        outcome
    }

    /// `None` if it cannot move to another shard.
    fn into_stream(self: Box<Self>) -> Option<TcpStream> {
        None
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

    fn into_stream(self: Box<Self>) -> Option<TcpStream> {
        Some(Socket::into_stream(*self))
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
    #[error("this node cannot reach a majority of its cluster")]
    CutOff,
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
            Self::CutOff => ("cut_off", false),
        }
    }
}
