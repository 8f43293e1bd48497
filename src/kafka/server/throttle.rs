//! Quotas on a connection: an answer says how long to wait, and the next request is unread for that long.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

use super::connection::Connection;
use super::transport::Close;
use crate::kafka::Context;
use crate::kafka::api::ApiId;
use crate::kafka::wire::reply::Reply;
use crate::model::QuotaKind;
use crate::runtime::within;
use crate::service::ClientQuotas;

#[derive(Default)]
pub struct Throttling {
    quotas: RefCell<ClientQuotas>,
    /// An uptime.
    until: Cell<Option<Duration>>,
}

impl Throttling {
    pub fn is_due(&self) -> bool {
        self.until.get().is_some()
    }
}

impl Connection {
    /// Waits out what the client was last told to, unless the quotas change first.
    pub(super) async fn serve_throttle(&self, until: Duration) -> Result<(), Close> {
        let (scheduler, quotas) = (self.server.scheduler(), &self.throttling.quotas);
        let wait = until.saturating_sub(scheduler.uptime());
        // A client that has given up is not noticed meanwhile, and must not keep its place for days.
        let longest = self.server.config.limits.idle_timeout;
        let is_lifted = || {
            self.service()
                .have_quotas_changed(&quotas.borrow())
                .then_some(())
        };
        let lifted = self.server.cluster.changed().until(is_lifted);
        match within(scheduler, wait.min(longest), lifted).await {
            None if wait > longest => Err(Close::Idle),
            _ => Ok(()),
        }
    }

    pub(super) fn take_throttle(&self) -> Option<Duration> {
        self.throttling.until.take()
    }
}

impl Context {
    /// Charges the client, and gives the response's `throttle_time_ms`.
    pub(in crate::kafka) fn throttle(&self, bytes: Option<(QuotaKind, usize)>) -> i32 {
        let quotas = &mut self.throttling.quotas.borrow_mut();
        let wait = self.service().charge_quotas(&self.caller, quotas, bytes);
        if !wait.is_zero() {
            self.throttling
                .until
                .set(Some(self.server.scheduler().uptime() + wait));
        }
        wait.as_millis() as i32
    }

    /// The most bytes of records that the client's quota allows in one answer.
    pub(in crate::kafka) fn fetch_allowance(&self) -> usize {
        let quotas = &mut self.throttling.quotas.borrow_mut();
        self.service().fetch_allowance(&self.caller, quotas)
    }

    /// Charges the client for a request other than Produce, and writes the wait into its answer.
    pub(super) fn throttle_reply(&self, reply: &mut Reply) {
        let ApiId::Kafka(api) = self.api else { return };
        if matches!(
            api,
            ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate
        ) {
            return;
        }
        let is_fetch = matches!(api, ApiKey::Fetch | ApiKey::ShareFetch);
        let size = || reply.chunks.iter().map(Bytes::len).sum();
        let wait_ms = self.throttle(is_fetch.then(|| (QuotaKind::FetchedBytes, size())));
        if let (1.., Some(place)) = (wait_ms, place_of_wait(api, self.version)) {
            let header_bytes = 8 + usize::from(api.response_header_version(self.version) > 0);
            reply.overwrite(header_bytes + place, &wait_ms.to_be_bytes());
        }
    }
}

/// Where `throttle_time_ms` is in the body of a response, if it has a fixed place.
fn place_of_wait(api: ApiKey, version: i16) -> Option<usize> {
    use ApiKey::*;
    let first_version = match api {
        Metadata | OffsetCommit | OffsetFetch => 3,
        ListOffsets | JoinGroup => 2,
        FindCoordinator | Heartbeat | LeaveGroup | SyncGroup | DescribeGroups | ListGroups => 1,
        OffsetDelete => return Some(2),
        WriteTxnMarkers
        | DescribeQuorum
        | CreateDelegationToken
        | RenewDelegationToken
        | ExpireDelegationToken
        | DescribeDelegationToken => return None,
        _ => 0,
    };
    (version >= first_version).then_some(0)
}
