//! TLS on a client's connection.

use std::io;

use futures_rustls::TlsAcceptor;
use futures_rustls::server::TlsStream;

use super::connection::Connection;
use super::transport::{Close, Transport};
use crate::runtime::Socket;
use crate::security::certificate_principal;
use crate::tls::remedy;

/// What rustls may hold for a client that does not read.
const SEND_BUFFER_BYTES: usize = 32 << 10;
/// The largest record, with its header and its tag.
const RECORD_BYTES: usize = 18 << 10;
/// All that TLS adds to a connection: its keys, a record as it came and one in the clear, and what
/// waits to be sent. The 64 KiB that a handshake may take are freed before any of that is held.
pub const TLS_BYTES: usize = (4 << 10) + 2 * RECORD_BYTES + SEND_BUFFER_BYTES;

impl Transport for TlsStream<Socket> {}

impl Connection {
    /// Shakes hands if the listener uses TLS. Without SASL, a certificate says who the client is.
    pub(in crate::kafka) async fn secure(
        &self,
        socket: Socket,
    ) -> Result<Box<dyn Transport>, Close> {
        let config = match (self.listener().tls, self.service().tls_server()) {
            (false, _) => return Ok(Box::new(socket)),
            (true, Some(config)) => config,
            (true, None) => return Err(Close::Refused("the listener has no certificate".into())),
        };
        let limit =
            |tls: &mut rustls::ServerConnection| tls.set_buffer_limit(Some(SEND_BUFFER_BYTES));
        // Boxed, so that a connection without TLS does not carry its state.
        let handshake = Box::pin(TlsAcceptor::from(config).accept_with(socket, limit));
        let stream = handshake.await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                let cause = remedy::explain_io(&error).unwrap_or_else(|| error.to_string());
                self.turn_away("tls_refused", "", "", &cause)
            }
            _ => Close::Io(error),
        })?;
        let certificates = stream.get_ref().1.peer_certificates();
        if let (false, Some([certificate, ..])) = (self.listener().sasl, certificates) {
            let nameless =
                || self.turn_away("tls_refused", "", "", "the certificate has no subject");
            self.principal
                .replace(certificate_principal(certificate).ok_or_else(nameless)?);
            self.service().note_login(false);
        }
        Ok(Box::new(stream))
    }
}
