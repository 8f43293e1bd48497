//! Finds positions in partitions' logs: their ends, a time, or the end of a leader's epoch.

use std::rc::Rc;

use super::{Caller, Service, listed_twice};
use crate::cluster::{Metadata, Route};
use crate::model::{ApiError, ErrorCode, LeaderEpoch, Offset};
use crate::partition::{Partition, TimeQuery};
use crate::security::{Operation, Resource};

#[derive(Clone, Copy)]
pub enum LogPosition {
    End,
    Start,
    /// The end of tiered storage, of which there is none.
    Tiered,
    AtTime(i64),
    LatestTime,
}

/// What is asked of one partition.
pub struct LogQuery<'a, T> {
    pub topic: &'a str,
    pub index: i32,
    /// The epoch that the caller believes the leader to have, or -1.
    pub known_epoch: i32,
    pub asked: T,
}

pub struct FoundOffset {
    pub offset: Offset,
    /// -1 for either end of the log.
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
}

impl Service {
    /// Gives an outcome for each query, in order. A position that is an error is reported only if
    /// nothing else is wrong.
    pub async fn list_offsets<'a>(
        &self,
        caller: &Caller,
        queries: impl Iterator<Item = LogQuery<'a, Result<LogPosition, ApiError>>> + Clone,
        committed_only: bool,
    ) -> Vec<Result<Option<FoundOffset>, ApiError>> {
        let metadata = self.cluster.metadata();
        let named = queries.clone().map(|it| (it.topic, it.index));
        let mentions = caller.count_mentions(named).await;
        let jobs = queries.map(|it| {
            let route = self.route_query(caller, &metadata, &it)?;
            if mentions[&(it.topic, it.index)] > 1 {
                return Err(listed_twice());
            }
            Ok((route, (it.asked?, it.known_epoch, committed_only)))
        });
        self.scatter(caller, jobs, look_up).await
    }

    /// For each query, the last epoch up to the one asked for, and the offset at which it ended.
    pub async fn ends_of_epochs<'a>(
        &self,
        caller: &Caller,
        queries: impl Iterator<Item = LogQuery<'a, LeaderEpoch>>,
    ) -> Vec<Result<Option<(LeaderEpoch, Offset)>, ApiError>> {
        let metadata = self.cluster.metadata();
        let is_broker = self.may(caller, Operation::ClusterAction, Resource::Cluster);
        let jobs = queries.map(|it| {
            let route = match is_broker {
                true => self.cluster.route(metadata.topic(it.topic)?, it.index)?,
                false => self.route_query(caller, &metadata, &it)?,
            };
            Ok((route, (it.known_epoch, it.asked)))
        });
        let ends = self.scatter(caller, jobs, |partition, (known, asked)| async move {
            check_leader_epoch(&partition, known)?;
            Ok(partition.end_of_epoch(asked))
        });
        ends.await
    }

    fn route_query<T>(
        &self,
        caller: &Caller,
        metadata: &Metadata,
        query: &LogQuery<T>,
    ) -> Result<Route, ApiError> {
        let topic = self.topic(caller, metadata, Operation::Describe, query.topic)?;
        self.cluster.route(topic, query.index)
    }
}

/// Gives the leader's epoch, unless the caller knows another. A negative one stands for any.
pub fn check_leader_epoch(partition: &Partition, known: i32) -> Result<LeaderEpoch, ApiError> {
    let epoch = partition.leader_epoch()?;
    let code = match known {
        _ if known < 0 || known == epoch.0 => return Ok(epoch),
        _ if known < epoch.0 => ErrorCode::FencedLeaderEpoch,
        _ => ErrorCode::UnknownLeaderEpoch,
    };
    let message = format!("The leader's epoch is {epoch}, not {known}");
    Err(ApiError::new(code, message))
}

async fn look_up(
    partition: Rc<Partition>,
    (position, known_epoch, committed_only): (LogPosition, i32, bool),
) -> Result<Option<FoundOffset>, ApiError> {
    let current = check_leader_epoch(&partition, known_epoch)?;
    let marks = partition.marks();
    let at_time = |query| partition.offset_at_time(query, committed_only);
    let found = match position {
        LogPosition::End => Some((marks.limit(committed_only), -1)),
        LogPosition::Start => Some((marks.log_start, -1)),
        LogPosition::Tiered => None,
        LogPosition::AtTime(time) => at_time(TimeQuery::AtOrAfter(time)).await?,
        LogPosition::LatestTime => at_time(TimeQuery::Latest).await?,
    };
    Ok(found.map(|(offset, timestamp)| FoundOffset {
        offset,
        timestamp,
        epoch: match position {
            LogPosition::End => current,
            _ => partition.epoch_at(offset),
        },
    }))
}
