//! Accepts connections on shard 0, and deals them round the shards.

use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt as _;

use super::affinity::{Luggage, Move};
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
    server.census.add(to);
    let client = Client {
        id,
        peer,
        listener,
        bytes,
    };
    server
        .shard
        .post(to, move |server| client.start(server, stream, None));
}

/// What stays the same wherever a connection is served.
#[derive(Clone, Copy)]
struct Client {
    id: u64,
    peer: SocketAddr,
    listener: usize,
    /// What shard 0 counts for it.
    bytes: usize,
}

/// What a connection that has moved brings along: its luggage, and the start of its next request.
type Brought = Option<(Box<Luggage>, Vec<u8>)>;

impl Client {
    fn start(self, server: Rc<Server>, stream: TcpStream, brought: Brought) {
        server.shard.clone().spawn(async move {
            match self.serve(&server, stream, brought).await {
                Ok(moved) => self.hand_on(&server, *moved),
                Err(close) => self.close(&server, &close),
            }
        });
    }

    async fn serve(
        self,
        server: &Rc<Server>,
        stream: TcpStream,
        brought: Brought,
    ) -> Result<Box<Move>, Close> {
        let (socket, (luggage, staged)) = (Socket::new(stream)?, brought.unzip());
        let Self {
            id, peer, listener, ..
        } = self;
        let connection = Connection::new(
            server.clone(),
            id,
            peer,
            &socket,
            listener,
            luggage.map(|it| *it),
        )?;
        let work = async {
            let transport = connection.secure(socket).await?;
            connection
                .clone()
                .serve(transport, staged.unwrap_or_default())
                .await
        };
        work.or(async { Err(connection.login_overdue().await) })
            .await
    }

    fn hand_on(self, server: &Server, moved: Move) {
        server.metrics.moves.add(1);
        let brought = Some((Box::new(moved.luggage), moved.staged));
        (server.shard).post(moved.to, move |server| {
            self.start(server, moved.stream, brought)
        });
    }

    fn close(self, server: &Server, close: &Close) {
        note_closure(server, self.peer, close);
        let last = server.shard.id();
        server.shard.post(ShardId(0), move |server: Rc<Server>| {
            server.open_connections.update(|count| count - 1);
            server.connection_bytes.update(|used| used - self.bytes);
            server.census.remove(last);
        });
    }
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
