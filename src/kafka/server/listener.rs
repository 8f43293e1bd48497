//! Accepts connections on shard 0, and deals them round the shards.

use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt as _;

use super::connection::Connection;
use super::tls::TLS_BYTES;
use super::transport::Close;
use crate::kafka::{NetworkMemory, Server};
use crate::model::ShardId;
use crate::runtime::{Acceptor, Pacer, Socket};

/// How long the listener rests after a failure, such as having no file descriptor left.
const REST: Duration = Duration::from_millis(50);

/// Serves the config's listener number `listener` until the future is dropped.
pub async fn accept(server: Rc<Server>, acceptor: Acceptor, listener: usize) {
    let scheduler = server.scheduler();
    let mut pacer = Pacer::new(scheduler);
    loop {
        match acceptor.accept().await {
            Ok((stream, peer)) => deal(&server, stream, peer, listener),
            Err(error) => {
                if let Some(skipped) = server.closure_log.admit(scheduler.uptime()) {
                    tracing::warn!(skipped, "cannot accept a connection: {error}");
                }
                scheduler.sleep(REST).await;
            }
        }
        pacer.pace().await;
    }
}

fn deal(server: &Server, stream: TcpStream, peer: SocketAddr, listener: usize) {
    let limit = server.config.limits.max_connections;
    if server.open_connections.get() >= limit {
        let cause = format!("the broker has its limit of {limit} connections");
        return note_closure(server, peer, &Close::Refused(cause));
    }
    let has_tls = server.config.listeners[listener].tls;
    let bytes = NetworkMemory::PER_CONNECTION + usize::from(has_tls) * TLS_BYTES;
    if server.connection_bytes() + bytes > server.memory.connection_bytes * server.shard.count() {
        let cause = "the broker has no memory for another connection; raise --memory";
        return note_closure(server, peer, &Close::Refused(cause.into()));
    }
    server.open_connections.update(|count| count + 1);
    server.connection_bytes.update(|used| used + bytes);
    let id = server.accepted.replace(server.accepted.get() + 1);
    let to = ShardId(id as usize % server.shard.count());
    server.shard.post(to, move |server: Rc<Server>| {
        server.shard.clone().spawn(async move {
            let close = serve(&server, stream, id, peer, listener).await;
            note_closure(&server, peer, &close.unwrap_or_else(Close::Io));
            server.shard.post(ShardId(0), move |server: Rc<Server>| {
                server.open_connections.update(|count| count - 1);
                server.connection_bytes.update(|used| used - bytes);
            });
        });
    });
}

async fn serve(
    server: &Rc<Server>,
    stream: TcpStream,
    id: u64,
    peer: SocketAddr,
    listener: usize,
) -> std::io::Result<Close> {
    let socket = Socket::new(stream)?;
    let connection = Connection::new(server.clone(), id, peer, &socket, listener)?;
    let work = async {
        match connection.secure(socket).await {
            Ok(transport) => connection.clone().serve(transport).await,
            Err(close) => close,
        }
    };
    Ok(work.or(connection.login_overdue()).await)
}

fn note_closure(server: &Server, peer: SocketAddr, close: &Close) {
    let (reason, is_notable) = close.reason();
    server.metrics.closed(reason);
    if !is_notable {
        tracing::debug!(%peer, "a connection ended: {close}");
    } else if let Some(skipped) = server.closure_log.admit(server.scheduler().uptime()) {
        tracing::warn!(%peer, skipped, "closed a connection: {close}");
    }
}
