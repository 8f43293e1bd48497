//! A non-blocking TCP stream, with or without TLS, and a way to wait for several.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::tls::{read_certificates, read_identity, tls_provider};

pub struct Socket {
    tcp: TcpStream,
    tls: Option<Box<ClientConnection>>,
}

impl Socket {
    pub fn connect(
        address: &str,
        tls: Option<&Arc<ClientConfig>>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let mut tcp = Err(io::Error::other("the name has no address"));
        for candidate in address.to_socket_addrs()? {
            tcp = tcp.or_else(|_| TcpStream::connect_timeout(&candidate, timeout));
        }
        let mut tcp = tcp?;
        tcp.set_nodelay(true)?;
        let tls = match tls {
            None => None,
            Some(config) => {
                let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
                let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
                let session =
                    ClientConnection::new(config.clone(), name.map_err(io::Error::other)?);
                let mut session = session.map_err(io::Error::other)?;
                tcp.set_read_timeout(Some(timeout))?;
                tcp.set_write_timeout(Some(timeout))?;
                while session.is_handshaking() {
                    session.complete_io(&mut tcp)?;
                }
                Some(Box::new(session))
            }
        };
        tcp.set_nonblocking(true)?;
        Ok(Self { tcp, tls })
    }

    /// Takes as much as fits now, or fails with `WouldBlock`.
    pub fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            None => self.tcp.write_vectored(parts),
            Some(tls) => tls.writer().write_vectored(parts),
        }
    }

    /// Sends what TLS holds back, or fails with `WouldBlock`.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.tcp)?;
        }
        Ok(())
    }

    /// Fills `buffer`'s spare capacity with what has arrived. Says whether more may be there.
    pub fn read(&mut self, buffer: &mut BytesMut) -> io::Result<bool> {
        let closed = || io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection");
        let Some(tls) = &mut self.tls else {
            let spare = buffer.spare_capacity_mut();
            let room = spare.len();
            let read = rustix::io::read(&self.tcp, spare)?.0.len();
            if read == 0 {
                return Err(closed());
            }
            // SAFETY: the kernel has just initialised that many bytes of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + read) };
            return Ok(read == room);
        };
        if tls.read_tls(&mut self.tcp)? == 0 {
            return Err(closed());
        }
        let state = tls.process_new_packets().map_err(io::Error::other)?;
        let start = buffer.len();
        buffer.resize(start + state.plaintext_bytes_to_read(), 0);
        tls.reader().read_exact(&mut buffer[start..])?;
        Ok(true)
    }

    pub fn interest(&self, has_output: bool) -> Interest<'_> {
        let writes = has_output || self.tls.as_ref().is_some_and(|tls| tls.wants_write());
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, writes);
        PollFd::new(&self.tcp, events)
    }
}

/// What one socket waits for.
pub type Interest<'a> = PollFd<'a>;

/// Sleeps until a socket is ready, a signal arrives or the time is up, to the microsecond.
/// Says for each socket whether it is ready.
pub fn wait<'a>(interests: impl IntoIterator<Item = Interest<'a>>, timeout: Duration) -> Vec<bool> {
    let mut interests = Vec::from_iter(interests);
    // A failure leaves nothing marked as ready, which callers take as an early wake-up.
    let _ = poll(&mut interests, Timespec::try_from(timeout).ok().as_ref());
    interests
        .iter()
        .map(|it| !it.revents().is_empty())
        .collect()
}

/// PEM files. Without `authority`, the system's certificates are trusted.
pub struct TlsFiles<'a> {
    pub authority: Option<&'a Path>,
    /// A certificate chain and its key, for a listener that asks for one.
    pub identity: Option<(&'a Path, &'a Path)>,
}

pub fn tls_config(files: TlsFiles) -> anyhow::Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match files.authority {
        Some(path) => read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = ClientConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(match files.identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => {
            let identity = SingleCertAndKey::from(read_identity(certificate, key)?);
            builder.with_client_cert_resolver(Arc::new(identity))
        }
    }))
}
