//! Keeps every shard's copy of the identity provider's keys up to date. Shard 0 reads them.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::Service;
use crate::model::{KeySource, ShardId};
use crate::runtime::{Signal, off_shard, within};
use crate::security::KeySet;

/// However many tokens name unknown keys, the provider is asked no more often.
const LEAST_INTERVAL: Duration = Duration::from_secs(2);
const URL_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Counts the readings of the key set.
#[derive(Default)]
pub(super) struct KeyReadings {
    wanted: Cell<u64>,
    begun: Cell<u64>,
    ended: Cell<u64>,
    changed: Signal,
}

impl Service {
    /// Runs on shard 0 for as long as the broker does. While the set cannot be read, the last one serves.
    pub async fn follow_token_keys(self: Rc<Self>) {
        let Some(oauth) = &self.config.security.oauth else {
            return;
        };
        let (readings, scheduler) = (&self.key_readings, self.shard.scheduler());
        let mut complaint = None;
        loop {
            readings.begun.update(|count| count + 1);
            let failure = self.read_token_keys(oauth.keys.clone()).await.err();
            let failure = failure.map(|error| error.to_string());
            if let Some(cause) = failure.as_ref().filter(|_| failure != complaint) {
                tracing::warn!(
                    cause,
                    "tokens are checked against the keys that were last read, if any"
                );
            }
            complaint = failure;
            readings.ended.set(readings.begun.get());
            readings.changed.notify();
            scheduler.sleep(LEAST_INTERVAL).await;
            let rest = match (&oauth.keys, &complaint) {
                (KeySource::File(_), _) => continue,
                (_, Some(_)) => RETRY_INTERVAL,
                (_, None) => URL_INTERVAL,
            };
            let is_wanted = || (readings.wanted.get() > readings.begun.get()).then_some(());
            within(
                scheduler,
                rest - LEAST_INTERVAL,
                readings.changed.until(is_wanted),
            )
            .await;
        }
    }

    async fn read_token_keys(&self, source: KeySource) -> io::Result<()> {
        let load = move || KeySet::load(&source).map_err(|it| io::Error::other(format!("{it:#}")));
        let keys = Arc::new(off_shard(load).await?);
        if keys != self.logins.keyring.borrow().token_keys {
            tracing::info!(keys = keys.count(), "read the identity provider's keys");
            let set = async move |it: Rc<Self>| it.logins.keyring.borrow_mut().token_keys = keys;
            self.shard.call_all(set).await;
        }
        Ok(())
    }

    /// Returns once a reading that began after this call has ended.
    pub(super) async fn await_fresh_token_keys(&self) {
        let wait = async |keeper: Rc<Self>| {
            let readings = &keeper.key_readings;
            let next = readings.begun.get() + 1;
            readings.wanted.set(next);
            readings.changed.notify();
            let has_ended = || (readings.ended.get() >= next).then_some(());
            readings.changed.until(has_ended).await;
        };
        self.shard.call(ShardId(0), wait).await;
    }
}
