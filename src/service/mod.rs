//! What clients can ask of the broker, whichever protocol they speak.
//!
//! An operation takes a [`Caller`], authorises it, does the work, writes the audit trail and gives
//! a typed result. A front end only translates. Nothing here knows a connection or a wire message.

mod acls;
mod alter_configs;
mod audit;
mod authorization;
mod broker_configs;
mod bulk;
mod caller;
mod configs;
mod delete_records;
mod discovery;
mod dynamic_configs;
mod features;
pub mod groups;
mod keys;
mod loggers;
mod login;
mod moving;
mod offsets;
mod partitions;
mod planning;
mod produce;
mod quotas;
mod replicas;
mod throttle;
mod token_keys;
mod topics;
mod transactions;
mod users;
mod what_if;

use std::rc::Rc;
use std::sync::Arc;

pub use self::alter_configs::{ConfigAlteration, ConfigEdit, ConfigOperation};
pub use self::bulk::WAVE;
pub use self::caller::{Caller, TimeSlice};
pub use self::configs::{ConfigEntry, ConfigResource, ConfigResourceType};
pub use self::delete_records::RecordDeletion;
pub use self::discovery::{CoordinatorKey, PartitionView};
pub use self::features::{FeatureUpdate, GROUP_VERSION, SHARE_VERSION};
pub use self::keys::{Expectation, KeyAppend};
use self::login::Logins;
pub use self::offsets::{LogPosition, LogQuery, check_leader_epoch};
pub use self::partitions::LedPartition;
pub use self::produce::{ProduceOptions, RequestMemory};
pub use self::quotas::{NameFilter, QuotaFilter};
pub use self::replicas::{Election, Move, PartitionSet, Reassignment};
pub use self::throttle::ClientQuotas;
use self::throttle::Throttle;
use self::token_keys::KeyReadings;
pub use self::topics::{NewPartitions, NewTopic, TopicSelector};
pub use self::transactions::{TransactionFilter, Transactor};
use crate::cluster::Cluster;
use crate::model::{ApiError, BrokerConfig, ErrorCode};
use crate::runtime::{AsyncMutex, Counter, Report, Shard};
use crate::security::{Audit, Keyring};

/// Every shard has one, which its front ends share. An operation runs on its caller's shard.
pub struct Service {
    shard: Rc<Shard>,
    cluster: Rc<Cluster>,
    config: Arc<BrokerConfig>,
    audit: Audit,
    denials: Counter,
    logins: Logins,
    key_readings: KeyReadings,
    throttle: Throttle,
    /// Held while a large batch is checked on a thread of its own.
    checking: AsyncMutex,
}

impl Service {
    /// The shard must have its [`Cluster`].
    pub fn start(shard: Rc<Shard>, config: Arc<BrokerConfig>, keyring: Keyring) -> Rc<Self> {
        let service = Rc::new(Self {
            cluster: shard.service(),
            audit: Audit::new(shard.scheduler().clone()),
            shard,
            config,
            throttle: Throttle::new(&keyring.secret),
            key_readings: KeyReadings::default(),
            logins: Logins::new(keyring),
            denials: Counter::default(),
            checking: AsyncMutex::default(),
        });
        service.shard.provide(Rc::new(transactions::RELAY));
        let this = service.clone();
        let report = move || std::future::ready(this.report());
        service.shard.report_with(report);
        service.shard.spawn(service.clone().summarise_audit());
        service.shard.spawn(service.clone().share_charges());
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
        self.throttle.report(&mut report);
        self.logins.report(self.shard.id().0 == 0, &mut report);
        report
    }
}

pub fn invalid(message: &'static str) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

pub fn listed_twice() -> ApiError {
    invalid("It is listed twice in the request")
}
