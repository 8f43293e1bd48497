//! Loops over as many things as a caller cares to name. They yield to the shard's other work.

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use super::{Caller, Service};
use crate::cluster::Route;
use crate::model::ApiError;
use crate::partition::Partition;

/// How many partitions, or changes of the metadata, a shard is handed at once.
pub const WAVE: usize = 512;

impl Caller {
    /// Runs the iterator to its end, and lets the shard do other work between its items.
    pub async fn collect<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let items = items.into_iter();
        let mut all = Vec::with_capacity(items.size_hint().0);
        for item in items {
            all.push(item);
            self.pace().await;
        }
        // The operation may be going through a great many lists that are empty.
        self.pace().await;
        all
    }

    pub async fn count_mentions<K: Hash + Eq>(
        &self,
        keys: impl Iterator<Item = K>,
    ) -> HashMap<K, usize> {
        let mut mentions = HashMap::with_capacity(keys.size_hint().0);
        for key in keys {
            *mentions.entry(key).or_default() += 1;
            self.pace().await;
        }
        mentions
    }
}

impl Service {
    /// Runs `work` on each job's partition, a wave at a time. Gives the answers in order.
    /// Whoever made the jobs has authorised them.
    pub async fn scatter<I: Send + 'static, R: Send + 'static, F>(
        &self,
        caller: &Caller,
        mut jobs: impl Iterator<Item = Result<(Route, I), ApiError>>,
        work: fn(Rc<Partition>, I) -> F,
    ) -> Vec<Result<R, ApiError>>
    where
        F: Future<Output = Result<R, ApiError>> + 'static,
    {
        let mut answers = Vec::new();
        loop {
            let wave = caller.collect(jobs.by_ref().take(WAVE)).await;
            if wave.is_empty() {
                return answers;
            }
            answers.extend(self.cluster.scatter(wave, work).gather().await);
        }
    }
}

/// Has `store` act on the items that are no errors, a wave at a time, and give each one's outcome.
/// If it fails, each item of the wave gets the error.
pub(super) async fn in_waves<T, R>(
    caller: &Caller,
    items: Vec<Result<T, ApiError>>,
    store: impl AsyncFn(&[&T]) -> Result<Vec<Result<R, ApiError>>, ApiError>,
) -> Vec<Result<R, ApiError>> {
    let mut outcomes = Vec::new();
    for wave in Vec::from_iter(items.iter().flatten()).chunks(WAVE) {
        match store(wave).await {
            Ok(stored) => outcomes.extend(stored),
            Err(error) => outcomes.extend(wave.iter().map(|_| Err(error.clone()))),
        }
        caller.pace().await;
    }
    let mut outcomes = outcomes.into_iter();
    let outcome = |item: Result<T, _>| item.and_then(|_| outcomes.next().expect("its outcome"));
    caller.collect(items.into_iter().map(outcome)).await
}
