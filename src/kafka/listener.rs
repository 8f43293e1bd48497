//! Accepts connections on shard 0, and deals them round the shards.

use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt as _;

use super::Front;
use super::connection::Connection;
use super::transport::Close;
use crate::model::ShardId;
use crate::runtime::{Acceptor, Pacer, Socket};

/// How long the listener rests after a failure, such as having no file descriptor left.
const REST: Duration = Duration::from_millis(50);

/// Serves the config's listener number `listener` until the future is dropped.
pub async fn accept(front: Rc<Front>, acceptor: Acceptor, listener: usize) {
    let scheduler = front.scheduler();
    let mut pacer = Pacer::new(scheduler);
    loop {
        match acceptor.accept().await {
            Ok((stream, peer)) => deal(&front, stream, peer, listener),
            Err(error) => {
                if let Some(skipped) = front.closure_log.admit(scheduler.uptime()) {
                    tracing::warn!(skipped, "cannot accept a connection: {error}");
                }
                scheduler.sleep(REST).await;
            }
        }
        pacer.pace().await;
    }
}

fn deal(front: &Front, stream: TcpStream, peer: SocketAddr, listener: usize) {
    let limit = front.config.limits.max_connections;
    if front.open_connections.get() >= limit {
        let cause = format!("the broker has its limit of {limit} connections");
        return note_closure(front, peer, &Close::Refused(cause));
    }
    front.open_connections.set(front.open_connections.get() + 1);
    let id = front.accepted.replace(front.accepted.get() + 1);
    let to = ShardId(id as usize % front.shard.count());
    front.shard.post(to, move |front: Rc<Front>| {
        front.shard.clone().spawn(async move {
            let close = serve(&front, stream, id, peer, listener).await;
            note_closure(&front, peer, &close.unwrap_or_else(Close::Io));
            front.shard.post(ShardId(0), |front: Rc<Front>| {
                front.open_connections.set(front.open_connections.get() - 1);
            });
        });
    });
}

async fn serve(
    front: &Rc<Front>,
    stream: TcpStream,
    id: u64,
    peer: SocketAddr,
    listener: usize,
) -> std::io::Result<Close> {
    let socket = Socket::new(stream)?;
    let connection = Connection::new(front.clone(), id, peer, &socket, listener)?;
    let work = async {
        match connection.secure(socket).await {
            Ok(transport) => connection.clone().serve(transport).await,
            Err(close) => close,
        }
    };
    Ok(work.or(connection.login_overdue()).await)
}

fn note_closure(front: &Front, peer: SocketAddr, close: &Close) {
    let (reason, is_notable) = close.reason();
    front.metrics.closed(reason);
    if !is_notable {
        tracing::debug!(%peer, "a connection ended: {close}");
    } else if let Some(skipped) = front.closure_log.admit(front.scheduler().uptime()) {
        tracing::warn!(%peer, skipped, "closed a connection: {close}");
    }
}
