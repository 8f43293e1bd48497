//! What a handler knows about its request, besides the body.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::protocol::{Decodable, StrBytes};

use super::connection::Connection;
use super::memory::MemoryPermit;
use super::transport::Close;
use crate::cluster::Cluster;
use crate::kafka::api::{Api, ApiId};
use crate::kafka::wire::decode::{self, Head, Probe};
use crate::model::{ApiError, Endpoint, NodeId};
use crate::runtime::Shard;
use crate::security::{Operation, Resource};
use crate::service::Caller;

/// A request with up to this many fields is small enough to need no more room decoded.
const FEW_FIELDS: usize = 64;
/// What a field may come to, decoded and with its part of the response.
const BYTES_PER_FIELD: usize = 128;

/// It dereferences to the request's [`Connection`].
pub struct Context {
    pub connection: Rc<Connection>,
    pub api: ApiId,
    pub version: i16,
    /// Its client id is a copy, so it may be kept. Every other string of a request pins the
    /// request's buffer.
    pub caller: Caller,
    pub(in crate::kafka) correlation_id: i32,
    received: Duration,
    rooms: RefCell<smallvec::SmallVec<[MemoryPermit; 2]>>,
}

impl Deref for Context {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Context {
    /// Takes the header off a frame, and gives the body.
    pub(in crate::kafka) fn new(
        connection: Rc<Connection>,
        api: &Api,
        head: &Head,
        frame: Bytes,
        room: MemoryPermit,
    ) -> Result<(Self, Bytes), Close> {
        let (header, body) = decode::header(api.key, head.version, frame)?;
        let context = Self {
            received: connection.server.scheduler().uptime(),
            caller: connection.new_caller(api.name, header.client_id),
            connection,
            api: api.key,
            version: head.version,
            correlation_id: header.correlation_id,
            rooms: RefCell::new(smallvec::smallvec![room]),
        };
        Ok((context, body))
    }

    /// Decodes the body as `version`, after waiting for room if it has a great many fields.
    pub(in crate::kafka) async fn decode<T: Decodable>(
        &self,
        body: Bytes,
        version: i16,
    ) -> Result<T, Close> {
        let malformed = |error| decode::malformed(self.api, self.version, error);
        let mut probe = Probe::<T>::run(body, version).map_err(malformed)?;
        if probe.fields > FEW_FIELDS {
            let (budget, bytes) = (&self.server.memory.decoded, probe.fields * BYTES_PER_FIELD);
            let room = match budget.try_reserve(bytes) {
                Some(room) => room,
                // Those who hold this budget may be waiting for the turn.
                None if self.holds_oversize_permit() => budget.charge(bytes),
                None => {
                    probe.forget();
                    budget.reserve(bytes).await
                }
            };
            self.hold(MemoryPermit::Reserved(room));
        }
        probe.finish().map_err(malformed)
    }

    /// Keeps `room` until the request is answered.
    pub(in crate::kafka) fn hold(&self, room: MemoryPermit) {
        self.rooms.borrow_mut().push(room);
    }

    pub(in crate::kafka) fn holds_oversize_permit(&self) -> bool {
        let rooms = self.rooms.borrow();
        rooms
            .iter()
            .any(|room| matches!(room, MemoryPermit::Oversize(_)))
    }

    /// Gives back the request's room. A handler that may wait for long calls this first, once it
    /// has dropped the request and counted what it keeps against a limit of its own.
    pub fn release_request(&self) {
        self.rooms.take();
    }

    /// For what outlives the answer.
    pub(in crate::kafka) fn take_rooms(&self) -> impl Sized + use<> {
        self.rooms.take()
    }

    pub(in crate::kafka) fn note_answered(&self) {
        let latency = self.server.scheduler().uptime() - self.received;
        self.server.metrics.answered(self.api, latency);
    }

    pub fn shard(&self) -> &Rc<Shard> {
        &self.server.shard
    }

    pub fn cluster(&self) -> &Rc<Cluster> {
        &self.server.cluster
    }

    /// The brokers, at the addresses that this client should use.
    pub fn brokers(&self) -> Vec<(NodeId, Endpoint)> {
        self.cluster().brokers(self.listener(), self.local)
    }

    /// Counts an error that goes into the response, and gives its code.
    pub fn refuse(&self, error: &ApiError) -> i16 {
        self.server.metrics.refused(self.api, error.code);
        error.code.code()
    }

    /// The error code and message of an outcome. An error is counted.
    pub fn status<T>(&self, outcome: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
        match outcome {
            Ok(_) => (0, None),
            Err(error) => (self.refuse(error), Some(text(&error.message))),
        }
    }

    /// The bit field in which responses list those of `operations` that the client may do.
    pub fn authorized_operations(&self, operations: &[Operation], resource: Resource) -> i32 {
        let allowed = operations.iter().filter(|op| self.may(**op, resource));
        allowed.fold(0, |bits, operation| bits | 1 << *operation as i32)
    }
}

/// A copy of a string, for a response.
pub fn text(string: &str) -> StrBytes {
    StrBytes::from_string(string.to_owned())
}
