//! The connections between the nodes of a cluster. A single node has none of this.
//!
//! A shard dials the shard of a peer that it has something for, once for each [`Purpose`](hello::Purpose),
//! so no message crosses shards and an append never holds up a heartbeat. Nothing is resent: what
//! is queued on a connection that fails is lost.

mod dial;
mod frames;
mod hello;
mod listener;
mod network;
mod reach;
mod stream;
mod wire;

pub use hello::{Formats, Origin, Standing};
pub use listener::accept;
pub use network::{MAX_CALL_BYTES, Peers};
pub use reach::{Reach, Receiver};
pub use stream::PeerTls;
pub use wire::WireEndpoint;
