//! The byte stream under a connection between nodes, and the messages of its handshake.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use futures_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use rustls::pki_types::ServerName;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hello::{MAX_HELLO_BYTES, Preamble};
use crate::runtime::Socket;
use crate::tls::remedy;

/// Both ends of mutual TLS.
#[derive(Clone)]
pub struct PeerTls {
    pub server: Arc<rustls::ServerConfig>,
    pub client: Arc<rustls::ClientConfig>,
}

pub enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

/// An error that is the other side's doing, and worth a line in the log.
pub fn refusal(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

fn explained(error: io::Error) -> io::Error {
    remedy::explain_io(&error).map_or(error, refusal)
}

pub async fn read_preamble(socket: &mut Socket) -> io::Result<Preamble> {
    let mut bytes = [0; Preamble::BYTES];
    socket.read_exact(&mut bytes).await?;
    Preamble::decode(&bytes).map_err(refusal)
}

impl Stream {
    /// The peer's certificate must name `host`.
    pub async fn dialled(socket: Socket, tls: Option<&PeerTls>, host: &str) -> io::Result<Self> {
        let Some(tls) = tls else {
            return Ok(Self::Plain(socket));
        };
        let name = ServerName::try_from(host.to_owned()).map_err(refusal)?;
        let connecting = TlsConnector::from(tls.client.clone()).connect(name, socket);
        Ok(Self::Tls(Box::new(
            connecting.await.map_err(explained)?.into(),
        )))
    }

    pub async fn accepted(socket: Socket, tls: Option<&PeerTls>) -> io::Result<Self> {
        let Some(tls) = tls else {
            return Ok(Self::Plain(socket));
        };
        let accepting = TlsAcceptor::from(tls.server.clone()).accept(socket);
        Ok(Self::Tls(Box::new(
            accepting.await.map_err(explained)?.into(),
        )))
    }

    pub fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream,
        }
    }

    pub async fn say(&mut self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let frame = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
        self.io().write_all(&frame).await?;
        self.io().flush().await
    }

    pub async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.io().read_exact(&mut length).await?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_HELLO_BYTES {
            return Err(refusal(format!("its handshake claims {length} bytes")));
        }
        let mut body = vec![0; length];
        self.io().read_exact(&mut body).await?;
        postcard::from_bytes(&body).map_err(|_| refusal("its handshake cannot be read"))
    }

    /// Appends up to `limit` bytes to `buffer`, which has room for them. Gives 0 at the end.
    pub fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        let stream = match self {
            Self::Plain(socket) => return socket.poll_append(cx, buffer, limit),
            Self::Tls(stream) => stream,
        };
        let filled = buffer.len();
        // TLS gives one record at a time.
        buffer.resize(filled + limit.min(16 << 10), 0);
        let outcome = Pin::new(stream).poll_read(cx, &mut buffer[filled..]);
        buffer.truncate(match outcome {
            Poll::Ready(Ok(count)) => filled + count,
            _ => filled,
        });
        outcome
    }
}
