//! What the rest of a node needs of the connections, so that a simulation can stand in for them.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::{Formats, Standing};
use crate::model::{Endpoint, FormatLevel, NodeId};
use crate::replication::{Envelope, Transport};

/// One shard's way to the other nodes.
pub trait Reach: Transport {
    fn deliver_to(&self, receiver: Rc<dyn Receiver>);

    /// Until it is set, no connection is made or taken.
    fn set_standing(&self, standing: Standing);

    /// The formats that this node works with.
    fn formats(&self) -> Formats;

    /// Has nothing more to do with a node that does not know this format.
    fn raise_format(&self, format: FormatLevel);

    /// Notes where a node is. What `--peers` says of it comes first.
    fn learn(&self, id: NodeId, address: &Endpoint);

    /// Asks a node what its data directory is, and which formats it works with.
    fn probe(&self, id: NodeId) -> LocalBoxFuture<'_, io::Result<(Standing, Formats)>>;

    /// Asks the shard of node `to` that has `slot`. `None` leaves open whether it was asked.
    fn call<'a>(
        &'a self,
        to: NodeId,
        slot: u64,
        request: &'a [u8],
    ) -> LocalBoxFuture<'a, Option<Bytes>>;
}

/// Takes what other nodes send to this shard.
pub trait Receiver {
    fn envelope(&self, from: NodeId, envelope: Envelope);

    /// Whether the shard has room for more entries.
    fn has_room(&self) -> bool;

    /// Gives the reply. The future is dropped if the connection is lost.
    fn call(&self, request: Bytes) -> LocalBoxFuture<'static, Vec<u8>>;
}
