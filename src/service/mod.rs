//! What clients can ask of the broker, whichever protocol they speak.
//!
//! An operation takes a [`Caller`], authorises it, does the work, writes the audit trail and gives
//! a typed result. A front end only translates. Nothing here knows a connection or a wire message.

mod audit;
mod authorization;
mod caller;

use std::rc::Rc;
use std::sync::Arc;

pub use self::audit::TopicLine;
pub use self::caller::{Caller, TimeSlice};
use crate::cluster::Cluster;
use crate::model::BrokerConfig;
use crate::runtime::{Counter, Report, Shard};
use crate::security::Audit;

/// Every shard has one, which its front ends share. An operation runs on its caller's shard.
pub struct Service {
    shard: Rc<Shard>,
    cluster: Rc<Cluster>,
    config: Arc<BrokerConfig>,
    audit: Audit,
    denials: Counter,
}

impl Service {
    /// The shard must have its [`Cluster`].
    pub fn start(shard: Rc<Shard>, config: Arc<BrokerConfig>) -> Rc<Self> {
        let service = Rc::new(Self {
            cluster: shard.service(),
            shard,
            config,
            audit: Audit::default(),
            denials: Counter::default(),
        });
        let this = service.clone();
        let report = move || std::future::ready(this.report());
        service.shard.report_with(report);
        service.shard.spawn(service.clone().summarise_audit());
        service
    }

    fn report(&self) -> Report {
        let mut report = Report::default();
        report.counter(
            "whittle_authorization_denials_total",
            "Operations that no ACL allowed.",
            &[],
            self.denials.get() as f64,
        );
        report
    }
}
