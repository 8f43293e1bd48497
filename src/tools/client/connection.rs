//! One connection to one broker: framing, version negotiation and pipelining.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, Request, StrBytes, VersionRange,
};

use super::socket::{self, Interest, Socket};
use super::{ClientError, Result, Settings, check, sasl};
use crate::tls::remedy;

const MAX_RESPONSE_BYTES: usize = 256 << 20;
const READ_BYTES: usize = 16 << 10;
const SLICES_PER_WRITE: usize = 64;
/// A node that takes longer to greet is passed over for another, or tried again.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Connection {
    address: String,
    socket: Socket,
    versions: HashMap<i16, VersionRange>,
    output: VecDeque<Bytes>,
    input: BytesMut,
    /// The correlation ids of the next request and of the next response.
    sent: i32,
    received: i32,
    timeout: Duration,
}

impl Connection {
    /// Connects, learns the broker's versions and logs in. It blocks until then.
    pub fn open(address: &str, settings: &Settings) -> Result<Self> {
        let timeout = GREETING_TIMEOUT.min(settings.timeout);
        let socket = Socket::connect(address, settings.tls.as_ref(), timeout);
        let mut connection = Self {
            socket: socket.map_err(|cause| io_error(address, cause))?,
            address: address.to_owned(),
            versions: HashMap::from([(ApiVersionsRequest::KEY, VersionRange { min: 0, max: 0 })]),
            output: VecDeque::new(),
            input: BytesMut::new(),
            sent: 0,
            received: 0,
            timeout,
        };
        let offer = connection.call(&ApiVersionsRequest::default())?;
        check(offer.error_code, None, || format!("{address} refused"))?;
        for api in offer.api_keys {
            let (min, max) = (api.min_version, api.max_version);
            let range = VersionRange { min, max };
            connection.versions.insert(api.api_key, range);
        }
        connection.timeout = settings.timeout;
        if let Some(credentials) = &settings.credentials {
            sasl::log_in(&mut connection, credentials)?;
        }
        Ok(connection)
    }

    /// The newest version of `R` that both sides know.
    pub fn version<R: Request>(&self) -> Result<i16> {
        let api = ApiKey::try_from(R::KEY);
        let max = match api {
            // The layout that the load generator writes without copying its batches.
            Ok(ApiKey::Produce) => 8,
            // Later versions address topics by id.
            Ok(ApiKey::Fetch) => 12,
            Ok(ApiKey::DeleteTopics) => 5,
            Ok(ApiKey::OffsetCommit) => 8,
            // Later versions take a list in place of one group or member.
            Ok(ApiKey::FindCoordinator) => 3,
            Ok(ApiKey::OffsetFetch) => 7,
            Ok(ApiKey::LeaveGroup) => 2,
            _ => R::VERSIONS.max,
        };
        let ours = VersionRange { max, ..R::VERSIONS };
        let common = self.versions.get(&R::KEY).map(|v| v.intersect(&ours));
        let common = common.filter(|range| !range.is_empty());
        common.map(|range| range.max).ok_or_else(|| {
            let api = api.map_or(R::KEY.to_string(), |api| format!("{api:?}"));
            self.fault(format_args!("supports no version {ours} of {api}"))
        })
    }

    /// Sends a request and blocks for its response. Nothing else may be in flight.
    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.send(request)?;
        self.await_response::<R>(Duration::ZERO)
    }

    /// Blocks for the next response, which the broker may hold back for `wait` on top of the timeout.
    pub fn await_response<R: Request>(&mut self, wait: Duration) -> Result<R::Response> {
        let deadline = Instant::now() + self.timeout + wait;
        loop {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(self.timed_out());
            };
            socket::wait([self.interest()], left);
            self.transfer()?;
            if let Some(response) = self.response::<R>()? {
                return Ok(response);
            }
        }
    }

    pub fn send<R: Request>(&mut self, request: &R) -> Result<()> {
        let mut body = BytesMut::new();
        let encoded = request.encode(&mut body, self.version::<R>()?);
        encoded.map_err(|cause| self.fault(format_args!("cannot take the request: {cause}")))?;
        self.send_encoded::<R>(vec![body.freeze()])
    }

    /// Sends a request whose body is these parts, in the layout of [`Self::version`].
    pub fn send_encoded<R: Request>(&mut self, body: Vec<Bytes>) -> Result<()> {
        let version = self.version::<R>()?;
        let mut front = BytesMut::with_capacity(32);
        front.put_i32(0);
        RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.sent)
            .with_client_id(Some(StrBytes::from_static_str("whittle")))
            .encode(&mut front, R::header_version(version))
            .map_err(|cause| self.fault(format_args!("cannot take the request: {cause}")))?;
        let size = front.len() - 4 + body.iter().map(Bytes::len).sum::<usize>();
        front[..4].copy_from_slice(&(size as u32).to_be_bytes());
        self.sent = self.sent.wrapping_add(1);
        self.output.push_back(front.freeze());
        let parts = body.into_iter().filter(|part| !part.is_empty());
        self.output.extend(parts);
        let written = self.write();
        self.settle(written)
    }

    /// Writes and reads what the socket allows, without blocking.
    pub fn transfer(&mut self) -> Result<()> {
        let written = self.write();
        self.settle(written)?;
        loop {
            let size = self.frame_size()?;
            let wanted = size.unwrap_or(0).saturating_sub(self.input.len());
            self.input.reserve(wanted + READ_BYTES);
            match self.socket.read(&mut self.input) {
                Ok(true) => {}
                // A broker may answer and then close: its answer says why.
                Err(_) if size.is_some() && wanted == 0 => return Ok(()),
                other => return self.settle(other.map(drop)),
            }
        }
    }

    /// The next response, if all of it has arrived. Responses come in the order of their requests.
    pub fn response<R: Request>(&mut self) -> Result<Option<R::Response>> {
        let Some(size) = self.frame_size()?.filter(|&size| size <= self.input.len()) else {
            return Ok(None);
        };
        let mut frame = self.input.split_to(size).freeze();
        frame.advance(4);
        let version = self.version::<R>()?;
        let garbled = |cause| self.fault(format_args!("sent an unreadable response: {cause}"));
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        if header.map_err(garbled)?.correlation_id != self.received {
            return Err(self.fault(format_args!("answered a request that was not the next")));
        }
        let response = R::Response::decode(&mut frame, version).map_err(garbled)?;
        self.received = self.received.wrapping_add(1);
        Ok(Some(response))
    }

    pub fn interest(&self) -> Interest<'_> {
        self.socket.interest(!self.output.is_empty())
    }

    pub fn timed_out(&self) -> ClientError {
        let cause = io::Error::new(ErrorKind::TimedOut, "it did not answer in time");
        io_error(&self.address, cause)
    }

    /// The size of the frame that is arriving, with its length field.
    fn frame_size(&self) -> Result<Option<usize>> {
        let Some(length) = self.input.first_chunk() else {
            return Ok(None);
        };
        match u32::from_be_bytes(*length) as usize {
            size @ 4..=MAX_RESPONSE_BYTES => Ok(Some(4 + size)),
            _ => Err(self.fault(format_args!(
                "does not speak Kafka's protocol; check the port, and whether it needs --tls"
            ))),
        }
    }

    fn write(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            let parts = self.output.iter().take(SLICES_PER_WRITE);
            let parts: Vec<_> = parts.map(|part| IoSlice::new(part)).collect();
            let mut written = self.socket.write(&parts)?;
            while let Some(part) = self.output.front_mut() {
                if part.len() > written {
                    part.advance(written);
                    break;
                }
                written -= part.len();
                self.output.pop_front();
            }
        }
        self.socket.flush()
    }

    fn settle(&self, outcome: io::Result<()>) -> Result<()> {
        match outcome {
            Err(e) if !matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Err(io_error(&self.address, e))
            }
            _ => Ok(()),
        }
    }

    fn fault(&self, what: std::fmt::Arguments) -> ClientError {
        ClientError::Failed(format!("the broker at {} {what}", self.address))
    }
}

fn io_error(address: &str, cause: io::Error) -> ClientError {
    if let Some(cause) = remedy::explain_io(&cause) {
        return ClientError::Failed(format!("TLS with {address} failed: {cause}"));
    }
    let address = super::printable(address);
    ClientError::Unreachable { address, cause }
}
