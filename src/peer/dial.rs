//! The connections that this shard opens.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::AsyncWriteExt;

use super::frames::{Connection, split_call};
use super::hello::{Answer, Hello, Preamble, Purpose};
use super::network::{Link, Node};
use super::stream::{Stream, read_preamble, refusal};
use super::wire::{WireAnswer, WireHello};
use super::{Formats, MAX_CALL_BYTES, Peers, Reach, Standing};
use crate::model::Endpoint;
use crate::runtime::{Socket, off_shard, within};

/// Short, since a new attempt gets through a network that has healed sooner than an old one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const REST_AFTER_FAILURE: Duration = Duration::from_millis(100);
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(2);

impl Peers {
    /// Connects, and carries the link's frames until that fails.
    pub(super) async fn carry(
        self: Rc<Self>,
        node: Rc<Node>,
        lane: Purpose,
        shard: usize,
        link: Rc<Link>,
    ) {
        let on_reply = async |frame| {
            let (id, reply) = split_call(frame)?;
            if let Some(caller) = link.calls.borrow_mut().remove(&id) {
                // It may have given up.
                caller.send(reply).ok();
            }
            Ok(())
        };
        let error = match self.dial(&node, lane, shard).await {
            Ok((stream, _, formats)) => {
                let connection = Connection::new(&self, (stream, formats), &link.queue);
                connection.run(MAX_CALL_BYTES + 8, on_reply).await
            }
            Err(error) => error,
        };
        node.links.borrow_mut().remove(&(lane, shard));
        let (now, address) = (self.shard.scheduler().uptime(), node.address.borrow());
        if error.kind() != io::ErrorKind::InvalidData {
            node.rest_until.set(now + REST_AFTER_FAILURE);
            tracing::debug!(node = %node.id, %address, ?lane, "lost a connection: {error}");
            return;
        }
        node.rest_until.set(now + REST_AFTER_REFUSAL);
        if let Some(skipped) = self.complaints.admit(now) {
            tracing::warn!(node = %node.id, %address, skipped, "cannot use a peer: {error}");
        }
    }

    pub(super) async fn dial(
        &self,
        node: &Node,
        lane: Purpose,
        shard: usize,
    ) -> io::Result<(Stream, Standing, Formats)> {
        let (scheduler, endpoint) = (self.shard.scheduler(), node.address.borrow().clone());
        let standing = self.standing.borrow().clone();
        let standing = standing.ok_or_else(|| io::Error::other("this node is starting"))?;
        let address = resolve(endpoint.clone()).await?;
        let ours = Preamble::new(self.formats(), self.tls().is_some(), shard);
        let mut socket = Socket::connect(address)?;
        let connected = within(scheduler, CONNECT_TIMEOUT, async {
            socket.write_all(&ours.encode()).await
        });
        connected.await.ok_or(io::ErrorKind::TimedOut)??;
        let handshake = async {
            let theirs = read_preamble(&mut socket).await?;
            ours.check(theirs).map_err(refusal)?;
            let shards = usize::from(theirs.shard).max(1);
            if node.shards.replace(shards) != shards && lane != Purpose::Probe {
                // What is queued was sorted by the old number.
                return Err(io::Error::other(format!("it has {shards} shard(s)")));
            }
            let mut stream = Stream::dialled(socket, self.tls().as_ref(), &endpoint.host).await?;
            let hello = Hello {
                from: self.me,
                shard: self.shard.id().0 as u16,
                address: self.config.address.clone(),
                standing,
                to: node.id,
                lane,
            };
            stream.say(&WireHello::from(hello)).await?;
            match stream.hear::<WireAnswer>().await?.into() {
                Answer::Welcome(standing) => Ok((stream, standing, theirs.formats)),
                Answer::NotYet => Err(io::Error::other("it has not joined yet")),
                Answer::Refused(cause) => Err(refusal(format!("it refused: {cause:?}"))),
            }
        };
        let shaken = within(scheduler, HANDSHAKE_TIMEOUT, handshake).await;
        shaken.ok_or(io::ErrorKind::TimedOut)?
    }
}

/// A name is looked up for each connection, since a node may come back at another address.
async fn resolve(Endpoint { host, port }: Endpoint) -> io::Result<SocketAddr> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok((ip, port).into());
    }
    let found = off_shard(move || (host, port).to_socket_addrs()).await?;
    let first = found.min_by_key(SocketAddr::is_ipv6);
    first.ok_or_else(|| io::Error::other("its name has no address"))
}
