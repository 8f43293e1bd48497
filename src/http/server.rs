//! hyper's HTTP/1 server over any byte stream of a shard, plain or TLS.
//!
//! It bounds the connections, the size of a request's head, and how long a client may keep a
//! connection waiting. A handler that reads a request's body bounds that body's size and time.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::future::or;
use futures_lite::{AsyncRead, AsyncWrite};
use hyper::body::Incoming;
use hyper::rt::ReadBufCursor;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};

use super::body::Body;
use crate::runtime::{Acceptor, Budget, Scheduler};

/// The most that a connection buffers of a request, and so the largest head. hyper allows no less.
const BUFFER_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 100;
const REST_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Runs `serve` in a task of its own for each connection, until the future is dropped. While
/// `max_connections` of those tasks run, a further connection is closed at once.
///
/// `serve` may hand the stream to another shard, and wait for it there.
pub async fn accept<F: Future<Output = ()> + 'static>(
    scheduler: &Rc<dyn Scheduler>,
    acceptor: Acceptor,
    max_connections: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let places = Budget::new(max_connections);
    loop {
        let Ok((stream, peer)) = acceptor.accept().await else {
            scheduler.sleep(REST_AFTER_FAILURE).await;
            continue;
        };
        if let Some(place) = places.try_reserve(1) {
            let connection = serve(stream, peer);
            scheduler.spawn(Box::pin(async move {
                connection.await;
                drop(place);
            }));
        }
        scheduler.pause().await;
    }
}

/// Answers the requests of one connection in turn, until either side ends it.
///
/// It fails with `TimedOut` if the head of a request, or the next piece of an answer, takes longer
/// than `timeout`. The time that `handle` takes does not count.
pub async fn serve_connection(
    scheduler: &Rc<dyn Scheduler>,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    timeout: Duration,
    handle: impl AsyncFn(Request<Incoming>) -> Response<Body>,
) -> io::Result<()> {
    let watchdog = Rc::new(Watchdog {
        scheduler: scheduler.clone(),
        timeout,
        fed_at: Cell::new(Some(scheduler.uptime())),
    });
    let service = service_fn(async |request| {
        watchdog.fed_at.set(None);
        // A client that pipelines its requests must not hold the shard.
        scheduler.pause().await;
        let response = handle(request).await;
        watchdog.feed();
        let watchdog = watchdog.clone();
        Ok::<_, Infallible>(response.map(|body| body.on_progress(move || watchdog.feed())))
    });
    let connection = http1::Builder::new()
        .max_buf_size(BUFFER_BYTES)
        .max_headers(MAX_HEADERS)
        // hyper's own timer would have to be `Send`.
        .header_read_timeout(None)
        // As `nc` does after its input.
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(Io(stream), service);
    let served = async { connection.await.map_err(io::Error::other) };
    or(served, watchdog.expired()).await
}

struct Watchdog {
    scheduler: Rc<dyn Scheduler>,
    timeout: Duration,
    /// `None` while a handler runs.
    fed_at: Cell<Option<Duration>>,
}

impl Watchdog {
    fn feed(&self) {
        self.fed_at.set(Some(self.scheduler.uptime()));
    }

    async fn expired(&self) -> io::Result<()> {
        loop {
            let now = self.scheduler.uptime();
            let deadline = self.fed_at.get().unwrap_or(now) + self.timeout;
            if now >= deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.scheduler.sleep(deadline - now).await;
        }
    }
}

/// Gives a stream hyper's I/O traits.
struct Io<S>(S);

impl<S: AsyncRead + Unpin> hyper::rt::Read for Io<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut cursor: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut buffer = [0; BUFFER_BYTES];
        let room = cursor.remaining().min(BUFFER_BYTES);
        let count = ready!(Pin::new(&mut self.0).poll_read(cx, &mut buffer[..room]))?;
        cursor.put_slice(&buffer[..count]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> hyper::rt::Write for Io<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    /// Otherwise hyper would copy each answer into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use bytes::Bytes;
    use futures_lite::{AsyncReadExt, AsyncWriteExt};
    use futures_util::future::join;
    use futures_util::stream;
    use hyper::body::Body as _;

    use super::*;
    use crate::runtime::{Socket, bind, on_shards};

    const TIMEOUT: Duration = Duration::from_millis(200);

    fn listen() -> (Acceptor, SocketAddr) {
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        (Acceptor::new(listener).unwrap(), address)
    }

    /// What a client reads until the connection ends.
    async fn rest_of(client: &mut Socket) -> String {
        let mut answer = Vec::new();
        // A connection that is closed with unread input is reset.
        let _ = client.read_to_end(&mut answer).await;
        String::from_utf8(answer).unwrap()
    }

    /// Sends `input` to a server that streams each request's body back. Gives the answers, and
    /// whether the server gave up waiting. `/slow` takes longer than the timeout.
    fn exchange(input: String) -> (String, bool) {
        on_shards(1, async move |shard| {
            let (acceptor, address) = listen();
            let mut client = Socket::connect(address).unwrap();
            let stream = Socket::new(acceptor.accept().await.unwrap().0).unwrap();
            let echo = async |request: Request<Incoming>| {
                if request.uri() == "/slow" {
                    shard.scheduler().sleep(2 * TIMEOUT).await;
                }
                let (mut body, mut pieces) = (request.into_body(), Vec::<Bytes>::new());
                while let Some(frame) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
                    pieces.extend(frame.unwrap().into_data());
                }
                Response::new(Body::streamed(stream::iter(pieces.into_iter().map(Ok))))
            };
            client.write_all(input.as_bytes()).await.unwrap();
            let served = serve_connection(shard.scheduler(), stream, TIMEOUT, echo);
            let (served, answer) = join(served, rest_of(&mut client)).await;
            let timed_out = served.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            (answer, timed_out)
        })
    }

    #[test]
    fn requests_with_bodies_share_a_connection_and_a_slow_handler_is_waited_for() {
        let (answer, timed_out) = exchange(
            "POST /slow HTTP/1.1\r\nContent-Length: 3\r\n\r\none\
             POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 3\r\n\r\ntwo"
                .into(),
        );
        let bodies = answer.split("HTTP/1.1 200 OK").skip(1);
        let bodies = Vec::from_iter(bodies.map(|it| it.split_once("\r\n\r\n").unwrap().1));
        assert_eq!(bodies, ["3\r\none\r\n0\r\n\r\n", "3\r\ntwo\r\n0\r\n\r\n"]);
        assert!(!timed_out);
    }

    #[test]
    fn a_head_that_never_ends_is_dropped_and_one_that_is_too_large_is_refused() {
        assert_eq!(exchange("GET / HTTP/1.1\r\n".into()), (String::new(), true));
        for filler in ["a: b\r\n".repeat(101), "a".repeat(BUFFER_BYTES) + ": b\r\n"] {
            let (answer, _) = exchange(format!("GET / HTTP/1.1\r\n{filler}\r\n"));
            assert!(answer.starts_with("HTTP/1.1 431 "), "{answer}");
        }
    }

    #[test]
    fn a_connection_over_the_limit_is_closed_until_a_place_is_free() {
        on_shards(1, async |shard| {
            let (acceptor, address) = listen();
            let greet = async |stream, _| {
                let mut socket = Socket::new(stream).unwrap();
                rest_of(&mut socket).await;
                socket.write_all(b"served").await.unwrap();
            };
            let finish = async |mut client: Socket| {
                let _ = client.close().await;
                rest_of(&mut client).await
            };
            let connect = || Socket::new(TcpStream::connect(address).unwrap()).unwrap();
            let clients = async {
                let (first, second) = (connect(), connect());
                assert_eq!(finish(second).await, "");
                assert_eq!(finish(first).await, "served");
                assert_eq!(finish(connect()).await, "served");
            };
            or(clients, accept(shard.scheduler(), acceptor, 1, greet)).await;
        });
    }
}
