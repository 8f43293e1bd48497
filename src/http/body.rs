//! The bodies of answers, whole or streamed.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream::{self, LocalBoxStream, Stream, StreamExt};
use hyper::body::{Frame, SizeHint};

const PIECE_BYTES: usize = 64 << 10;

pub struct Body {
    pieces: LocalBoxStream<'static, io::Result<Bytes>>,
    /// Without it the answer is chunked.
    length: Option<u64>,
}

impl Body {
    /// A piece is asked for only once the socket has taken most of those before it. An error
    /// closes the connection, so that the client cannot mistake a part for the whole.
    pub fn streamed(pieces: impl Stream<Item = io::Result<Bytes>> + 'static) -> Self {
        Self {
            pieces: pieces.boxed_local(),
            length: None,
        }
    }

    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self {
            length: Some(bytes.len() as u64),
            ..Self::streamed(stream::iter([Ok(bytes)]))
        }
    }

    /// A client that reads it slowly is seen to make progress. `held` is kept until the last piece is taken.
    pub fn in_pieces(mut bytes: Bytes, held: impl Sized + 'static) -> Self {
        let length = Some(bytes.len() as u64);
        let pieces = std::iter::from_fn(move || {
            let _held = &held;
            let piece = bytes.split_to(bytes.len().min(PIECE_BYTES));
            (!piece.is_empty()).then_some(Ok(piece))
        });
        Self {
            length,
            ..Self::streamed(stream::iter(pieces))
        }
    }

    /// Calls `note` each time that a piece is ready, and at the end.
    pub(super) fn on_progress(self, note: impl Fn() + 'static) -> Self {
        let mut pieces = self.pieces;
        let noted = stream::poll_fn(move |cx| {
            let next = pieces.poll_next_unpin(cx);
            if next.is_ready() {
                note();
            }
            next
        });
        Self {
            length: self.length,
            ..Self::streamed(noted)
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.pieces.poll_next_unpin(cx).map_ok(Frame::data)
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
