//! Tells systemd how the broker is getting on, if systemd started it.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Sends one of `sd_notify`'s states, such as `READY=1`.
pub fn notify(state: &str) {
    if let Some(socket) = std::env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send(&socket, state)
    {
        tracing::warn!("cannot tell systemd {state} at {socket:?}: {error}");
    }
}

fn send(socket: &OsStr, state: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    // Not without waiting: systemd's queue can be full at boot, and a lost READY fails the unit.
    sender.set_write_timeout(Some(std::time::Duration::from_secs(5)))?;
    sender.send_to_addr(state.as_bytes(), &address)
}
