//! TCP on a shard: system calls that never block, and io_uring to say when to try again.
//!
//! glommio's own listener sets SO_REUSEPORT, which lets a second broker share a port in silence,
//! and its stream can only read into memory that has been initialised.

use std::io::{self, IoSlice, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::io::{PollState, PollableFd};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

/// The kernel lets go of a killed process's rings, and so of its ports, a moment after its death.
const PORT_PATIENCE: Duration = Duration::from_secs(2);

/// Listens on `address`, or fails if anything else keeps it. The result may move to any shard.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let deadline = Instant::now() + PORT_PATIENCE;
    let listener = loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => break outcome?,
        }
    };
    listener.set_nonblocking(true)?;
    // Listening again only sets the backlog, which the kernel caps at net.core.somaxconn.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Accepts connections on the shard that made it.
pub struct Acceptor(PollableFd<TcpListener>);

impl Acceptor {
    /// Takes a listener from [`bind`].
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        Ok(Self(PollableFd::new(listener)?))
    }

    /// The stream may move to any shard. Dropping the future loses no connection.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        loop {
            match self.0.get_ref().accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.0.readable().await?
                }
                outcome => return outcome,
            }
        }
    }
}

/// A connection, bound to the shard that made it.
pub struct Socket {
    // The polls come first, so that they are cancelled before the descriptor is closed.
    readable: PollState,
    writable: PollState,
    /// The last read emptied the kernel's buffer, so the next one would only be told to wait.
    drained: bool,

    stream: PollableFd<TcpStream>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            readable: PollState::new(),
            writable: PollState::new(),
            drained: false,

            stream: PollableFd::new(stream)?,
        })
    }

    /// Begins to connect. The first write waits for that, and fails if it does.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let domain = socket2::Domain::for_address(address);
        let socket = socket2::Socket::new(domain, socket2::Type::STREAM.nonblocking(), None)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Self::new(socket.into()),
        }
    }

    /// The stream may move to any shard.
    pub fn into_stream(self) -> TcpStream {
        self.stream.into_inner()
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.stream.get_ref().local_addr()
    }

    /// The kernel's estimate, or zero if it gives none.
    pub fn round_trip(&self) -> Duration {
        // rustix has no call for this option.
        // SAFETY: `tcp_info` is all integers, for which zero is a value.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut size) = (
            self.stream.as_raw_fd(),
            size_of_val(&info) as libc::socklen_t,
        );
        let into = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `size` bytes to `info`.
        unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut size) };
        Duration::from_micros(info.tcpi_rtt.into())
    }

    /// Appends up to `limit` bytes to `buffer`, within its capacity. Gives 0 at the end.
    pub fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        let spare = buffer.spare_capacity_mut();
        let room = limit.min(spare.len());
        let receive = |stream: &TcpStream| {
            Ok(recv(stream, &mut spare[..room], RecvFlags::empty())?
                .0
                .0
                .len())
        };
        let count = ready!(self.poll_receive(cx, room, receive))?;
        // SAFETY: the kernel has initialised `count` bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + count) };
        Poll::Ready(Ok(count))
    }

    /// `receive` reads up to `room` bytes, and says how many.
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        mut receive: impl FnMut(&TcpStream) -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        loop {
            if self.drained {
                ready!(self.stream.poll_readable(cx, &mut self.readable))?;
            }
            match receive(self.stream.get_ref()) {
                Ok(count) => {
                    self.drained = count < room;
                    return Poll::Ready(Ok(count));
                }
                Err(Errno::WOULDBLOCK) => self.drained = true,
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, buffer.len(), |stream| {
            Ok(recv(stream, &mut *buffer, RecvFlags::empty())?.0)
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        // Each poll tries, since the kernel reports room only once a third of its buffer is free,
        // and a slow reader would look like a stalled one.
        loop {
            match this.stream.get_ref().write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
            ready!(this.stream.poll_writable(cx, &mut this.writable))?;
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.get_ref().shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;
    use futures_lite::{AsyncReadExt, AsyncWriteExt};
    use futures_util::future::join;

    use super::*;
    use crate::runtime::on_shards;

    fn loopback() -> (TcpListener, SocketAddr) {
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    #[test]
    fn a_port_in_use_is_refused() {
        let (_listener, address) = loopback();
        assert_eq!(bind(address).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }

    #[test]
    fn a_port_that_is_about_to_be_freed_is_waited_for() {
        let (listener, address) = loopback();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(50));
            drop(listener);
        });
        assert_eq!(bind(address).unwrap().local_addr().unwrap(), address);
    }

    #[test]
    fn a_cancelled_accept_loses_nothing_and_a_large_write_arrives_whole() {
        on_shards(1, async |_| {
            let (listener, address) = loopback();
            let acceptor = Acceptor::new(listener).unwrap();
            assert!(poll_once(acceptor.accept()).await.is_none());
            let mut client = Socket::new(TcpStream::connect(address).unwrap()).unwrap();
            let mut server = Socket::new(acceptor.accept().await.unwrap().0).unwrap();
            assert!(server.stream.get_ref().nodelay().unwrap());

            let sent: Vec<u8> = (0..16 << 20).map(|n| (n % 251) as u8).collect();
            let mut received = Vec::new();
            let write = async {
                client.write_all(&sent).await.unwrap();
                client.close().await.unwrap();
            };
            join(write, server.read_to_end(&mut received))
                .await
                .1
                .unwrap();
            assert!(received == sent);
        });
    }
}
