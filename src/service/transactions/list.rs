//! The transactional ids that this node coordinates.

use std::collections::HashSet;
use std::io;

use regex_lite::{Regex, RegexBuilder};

use crate::coordinator::transactions::{Listing, Transactions};
use crate::model::{ApiError, ErrorCode};
use crate::runtime::off_shard;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// Matching takes time in proportion to this, for each byte of each id.
const MAX_PATTERN_BYTES: usize = 16 << 10;

/// An id is listed if it passes each of these that is set.
pub struct TransactionFilter<'a> {
    /// As [`Phase::name`](crate::coordinator::transactions::Phase::name) gives them.
    pub phases: Option<Vec<&'static str>>,
    pub producer_ids: Option<HashSet<i64>>,
    pub older_than_ms: Option<i64>,
    /// A regular expression for the whole id.
    pub pattern: Option<&'a str>,
}

impl TransactionFilter<'_> {
    fn admits(&self, listing: &Listing, now_ms: i64) -> bool {
        let (phase, producer_id) = (listing.phase.name(), listing.producer_id);
        let age_ms = now_ms.saturating_sub(listing.started_ms.unwrap_or(-1));
        (self.phases.as_ref()).is_none_or(|phases| phases.contains(&phase))
            && (self.producer_ids.as_ref()).is_none_or(|ids| ids.contains(&producer_id))
            && self.older_than_ms.is_none_or(|least| age_ms > least)
    }
}

impl Service {
    pub async fn list_transactions(
        &self,
        caller: &Caller,
        filter: TransactionFilter<'_>,
    ) -> Result<Vec<Listing>, ApiError> {
        let pattern = match filter.pattern {
            Some(pattern) => Some(compile(pattern).await?),
            None => None,
        };
        let all = Transactions::ask_each(&self.shard, async |at| at.list().await).await?;
        let (now_ms, mut listed) = (self.shard.scheduler().now_ms(), Vec::new());
        for listing in all {
            let id = Resource::TransactionalId(&listing.id);
            if filter.admits(&listing, now_ms) && self.may(caller, Operation::Describe, id) {
                listed.push(listing);
            }
            caller.pace().await;
        }
        let Some(pattern) = pattern else {
            return Ok(listed);
        };
        // One match cannot be cut into slices, and with a long id may take a large part of a second.
        let matching = off_shard(move || {
            listed.retain(|listing| pattern.is_match(&listing.id));
            Ok(listed)
        });
        matching.await.map_err(no_thread)
    }
}

async fn compile(pattern: &str) -> Result<Regex, ApiError> {
    let invalid = |cause: String| ApiError::new(ErrorCode::InvalidRegularExpression, cause);
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid(format!("It has over {MAX_PATTERN_BYTES} bytes")));
    }
    let build = |pattern: &str| {
        let mut builder = RegexBuilder::new(pattern);
        builder.size_limit(MAX_PATTERN_BYTES).build()
    };
    let pattern = pattern.to_owned();
    // It must be valid by itself, or the brackets around it could pair with its own.
    let whole = move || Ok(build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$"))));
    let built = off_shard(whole).await.map_err(no_thread)?;
    built.map_err(|error| invalid(error.to_string()))
}

fn no_thread(error: io::Error) -> ApiError {
    let message = format!("cannot start a thread for the pattern: {error}");
    ApiError::new(ErrorCode::CoordinatorNotAvailable, message)
}
