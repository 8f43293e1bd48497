//! Holds clients to their quotas.
//!
//! Each shard has its own copy of each account, and tells the others what it has charged. So a
//! quota holds for the whole broker, however a client's connections are spread, and nothing is shared.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use siphasher::sip::SipHasher13;

use super::{Caller, Service};
use crate::model::{DynamicConfigs, QuotaKind};
use crate::runtime::{Report, Signal};
use crate::security::Principal;

/// A client that has been quiet may use this much of its quota at once, as in Kafka.
const BURST: Duration = Duration::from_secs(10);
/// As in Kafka, so that a pause of the broker's does not cost a client its session.
const LONGEST_FOR_TIME: Duration = Duration::from_secs(1);
const LONGEST_FOR_BYTES: Duration = Duration::from_secs(24 * 60 * 60);
const SHARING_INTERVAL: Duration = Duration::from_millis(50);
/// Beyond this, new clients with the same rate share one. An account is closed once it is paid up.
const MAX_ACCOUNTS: usize = 3500;

/// One quota, as it applies to some clients.
#[derive(Clone, Copy)]
struct Limit {
    /// A digest of whose it is.
    account: u64,
    kind: QuotaKind,
    per_second: f64,
}

struct Account {
    per_second: f64,
    /// The uptime by which the quota covers all that was used.
    paid_until: Duration,
}

#[derive(Default)]
struct Accounts(HashMap<u64, Account>);

/// One shard's.
pub(super) struct Throttle {
    /// The same on all shards, and unknown to clients.
    hasher: SipHasher13,
    accounts: RefCell<Accounts>,
    /// By account, what the other shards have yet to hear of.
    untold: RefCell<HashMap<u64, (Limit, f64)>>,
    charged: Signal,
    imposed: [Cell<Duration>; 3],
}

/// The quotas of one connection's client, as they were last looked up.
#[derive(Default)]
pub struct ClientQuotas {
    configs: Weak<DynamicConfigs>,
    client: Option<(Principal, String)>,
    limits: [Option<Limit>; 3],
}

impl Accounts {
    /// Gives how long the client is to wait, and the limit that it was charged under.
    fn charge(&mut self, mut limit: Limit, amount: f64, now: Duration) -> (Duration, Limit) {
        if self.0.len() >= MAX_ACCOUNTS && !self.0.contains_key(&limit.account) {
            limit.account = limit.per_second.to_bits() ^ limit.kind as u64;
        }
        let fresh = || Account {
            per_second: limit.per_second,
            paid_until: now,
        };
        let account = self.0.entry(limit.account).or_insert_with(fresh);
        // What was owed under another rate says nothing of this one.
        if account.per_second != limit.per_second {
            *account = fresh();
        }
        let most = BURST
            + match limit.kind {
                QuotaKind::RequestTime => LONGEST_FOR_TIME,
                _ => LONGEST_FOR_BYTES,
            };
        let cost = Duration::try_from_secs_f64(amount / limit.per_second).unwrap_or(most);
        let owed = account
            .paid_until
            .saturating_sub(now)
            .saturating_add(cost)
            .min(most);
        account.paid_until = now + owed;
        (owed.saturating_sub(BURST), limit)
    }
}

impl Throttle {
    pub fn new(secret: &[u8; 32]) -> Self {
        let key = |part: &str| SipHasher13::new().hash(&[secret, part.as_bytes()].concat());
        Self {
            hasher: SipHasher13::new_with_keys(key("quota 0"), key("quota 1")),
            accounts: RefCell::default(),
            untold: RefCell::default(),
            charged: Signal::default(),
            imposed: Default::default(),
        }
    }

    pub fn report(&self, report: &mut Report) {
        for kind in QuotaKind::ALL {
            report.counter(
                "whittle_throttled_seconds_total",
                "The waits that clients were given for passing a quota.",
                &[("quota", kind.name())],
                self.imposed[kind as usize].get().as_secs_f64(),
            );
        }
    }

    fn limit(&self, configs: &DynamicConfigs, kind: QuotaKind, caller: &Caller) -> Option<Limit> {
        let quota = configs.quota(kind, caller.principal.user_name(), &caller.client_id)?;
        let mut hasher = self.hasher;
        (kind, quota.user, quota.client_id).hash(&mut hasher);
        Some(Limit {
            account: hasher.finish(),
            kind,
            per_second: quota.per_second,
        })
    }
}

impl Service {
    /// Charges the caller for some bytes, and for the time that its task has had since it was last
    /// charged. Gives how long the front end is to leave its next request unread.
    pub fn charge_quotas(
        &self,
        caller: &Caller,
        quotas: &mut ClientQuotas,
        bytes: Option<(QuotaKind, usize)>,
    ) -> Duration {
        let time = (
            QuotaKind::RequestTime,
            caller.time_slice.take_used().as_secs_f64() * 100.0,
        );
        self.look_up_quotas(caller, quotas);
        let used = bytes
            .map(|(kind, bytes)| (kind, bytes as f64))
            .into_iter()
            .chain([time]);
        let waits = used.filter_map(|(kind, amount)| {
            let (throttle, limit) = (&self.throttle, quotas.limits[kind as usize]?);
            let now = self.shard.scheduler().uptime();
            let (wait, limit) = throttle.accounts.borrow_mut().charge(limit, amount, now);
            let mut untold = throttle.untold.borrow_mut();
            let earlier = untold.get(&limit.account).map_or(0.0, |it| it.1);
            untold.insert(limit.account, (limit, earlier + amount));
            throttle.charged.notify();
            throttle.imposed[kind as usize].update(|sum| sum.saturating_add(wait));
            Some(wait)
        });
        waits.max().unwrap_or_default()
    }

    /// The most that one answer should hold, so that the wait after it is short.
    pub fn fetch_allowance(&self, caller: &Caller, quotas: &mut ClientQuotas) -> usize {
        self.look_up_quotas(caller, quotas);
        let limit = quotas.limits[QuotaKind::FetchedBytes as usize];
        limit.map_or(usize::MAX, |it| {
            (it.per_second * BURST.as_secs_f64()) as usize
        })
    }

    /// Whether any quota may have changed since the client was last charged.
    pub fn have_quotas_changed(&self, quotas: &ClientQuotas) -> bool {
        quotas.configs.as_ptr() != Arc::as_ptr(&self.cluster.metadata().configs)
    }

    fn look_up_quotas(&self, caller: &Caller, quotas: &mut ClientQuotas) {
        let is_caller =
            |(principal, id): &(_, _)| *principal == caller.principal && *id == caller.client_id;
        if !self.have_quotas_changed(quotas) && quotas.client.as_ref().is_none_or(is_caller) {
            return;
        }
        let configs = &self.cluster.metadata().configs;
        *quotas = ClientQuotas {
            configs: Arc::downgrade(configs),
            ..ClientQuotas::default()
        };
        if configs.has_quotas() {
            quotas.client = Some((caller.principal.clone(), caller.client_id.clone()));
            quotas.limits = QuotaKind::ALL.map(|kind| self.throttle.limit(configs, kind, caller));
        }
    }

    /// Tells the other shards what this one has charged, and closes the accounts that are paid up.
    pub(super) async fn share_charges(self: Rc<Self>) {
        let (throttle, scheduler) = (&self.throttle, self.shard.scheduler());
        loop {
            let is_busy = || (!throttle.accounts.borrow().0.is_empty()).then_some(());
            throttle.charged.until(is_busy).await;
            scheduler.sleep(SHARING_INTERVAL).await;
            let untold: Arc<[_]> = throttle.untold.take().into_values().collect();
            let others = self
                .shard
                .all()
                .filter(|it| *it != self.shard.id() && !untold.is_empty());
            for shard in others {
                let untold = untold.clone();
                self.shard
                    .post(shard, move |other: Rc<Self>| other.hear_of_charges(&untold));
            }
            let now = scheduler.uptime();
            throttle
                .accounts
                .borrow_mut()
                .0
                .retain(|_, it| it.paid_until > now);
        }
    }

    fn hear_of_charges(&self, charges: &[(Limit, f64)]) {
        let now = self.shard.scheduler().uptime();
        for &(limit, amount) in charges {
            self.throttle
                .accounts
                .borrow_mut()
                .charge(limit, amount, now);
        }
        self.throttle.charged.notify();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn limit(account: u64, per_second: f64) -> Limit {
        Limit {
            account,
            kind: QuotaKind::ProducedBytes,
            per_second,
        }
    }

    #[test]
    fn a_client_that_waits_as_told_gets_its_burst_and_then_its_rate() {
        let (mut accounts, mut now) = (Accounts::default(), 500 * SECOND);
        for _ in 0..100 {
            now += accounts.charge(limit(1, 100.0), 50.0, now).0;
        }
        assert_eq!(now, 540 * SECOND);
        let mut wait = |limit, now| accounts.charge(limit, 1000.0, now).0;
        assert_eq!(wait(limit(2, 100.0), now), Duration::ZERO);
        assert_eq!(wait(limit(1, 100.0), now + 4 * SECOND), 6 * SECOND);
        assert_eq!(wait(limit(1, 50.0), now + 4 * SECOND), 10 * SECOND);
        assert_eq!(wait(limit(1, f64::MIN_POSITIVE), now), LONGEST_FOR_BYTES);
    }

    #[test]
    fn ever_new_client_ids_neither_grow_the_table_nor_escape() {
        let mut accounts = Accounts::default();
        let waits = (0..10_000).map(|id| accounts.charge(limit(id, 1.0), 1.0, SECOND).0);
        let shared = 10_000 - MAX_ACCOUNTS as u32;
        assert_eq!(waits.max(), Some(shared * SECOND - BURST));
        assert_eq!(accounts.0.len(), MAX_ACCOUNTS + 1);
    }
}
