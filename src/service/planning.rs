//! Stores changes of topics, and writes an audit line for each.

use super::audit::TopicLine;
use super::bulk::in_waves;
use super::{Caller, Service};
use crate::cluster::{Metadata, Planner};
use crate::model::ApiError;

impl Service {
    /// Plans and stores each of the items that are no errors.
    pub(super) async fn plan_each<T, R>(
        &self,
        caller: &Caller,
        validate_only: bool,
        items: Vec<Result<T, ApiError>>,
        plan: impl Fn(&Metadata, &mut Planner, &T) -> Result<R, ApiError>,
    ) -> Vec<Result<R, ApiError>> {
        let store = async |wave: &[&T]| {
            let planned = self.plan_audited(caller, validate_only, |metadata, planner| {
                Vec::from_iter(wave.iter().map(|item| plan(metadata, planner, item)))
            });
            planned.await
        };
        in_waves(caller, items, store).await
    }

    /// [`Cluster::plan_topics`](crate::cluster::Cluster::plan_topics), with a line for each topic changed.
    pub(super) async fn plan_audited<R>(
        &self,
        caller: &Caller,
        validate_only: bool,
        mut plan: impl FnMut(&Metadata, &mut Planner) -> R,
    ) -> Result<R, ApiError> {
        let planned = self
            .cluster
            .plan_topics(validate_only, |metadata, planner| {
                let value = plan(metadata, planner);
                let changes = planner.changes().iter().filter(|_| !validate_only);
                (
                    value,
                    changes
                        .filter_map(|it| TopicLine::of(metadata, it))
                        .collect(),
                )
            });
        let (value, lines) = planned.await?;
        self.audit_topics(caller, lines);
        Ok(value)
    }
}
