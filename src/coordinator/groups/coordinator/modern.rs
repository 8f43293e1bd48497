//! The requests to consumer groups and share groups, between whose two halves targets are computed.

use std::sync::Arc;

use super::{GroupCoordinator, Taken};
use crate::coordinator::groups::member::{Join, Joined};
use crate::coordinator::groups::modern::{Assigned, Description, Heartbeat, Kind, Matches};
use crate::model::{ApiError, ErrorCode};
use crate::runtime::Pacer;

pub enum Beat {
    Answered(Assigned),
    /// The caller must match this against the topics that the member may see, and then
    /// [go on](GroupCoordinator::resume_heartbeat).
    Unresolved(Arc<str>),
}

impl GroupCoordinator {
    /// The caller has seen the cluster at format level 2, in `version` of the metadata.
    pub async fn modern_heartbeat(
        &self,
        id: &str,
        beat: &Heartbeat,
        version: i64,
    ) -> Result<Beat, ApiError> {
        self.table.borrow_mut().use_kafka_format();
        self.term.has_room().await;
        let topics = self.cluster.metadata();
        if beat.epoch < 0 {
            self.change(|table, now| table.depart(id, beat, &*topics, now))?;
            self.term.settled().await;
            return Ok(Beat::Answered(Assigned {
                epoch: beat.epoch,
                partitions: None,
                is_waiting: false,
            }));
        }
        let pattern = self.change(|table, now| {
            table.admit(id, beat, &*topics, now)?;
            Ok::<_, ApiError>(
                table
                    .of_kind(id, beat.kind)?
                    .stale_pattern(&beat.member, version),
            )
        })?;
        match pattern {
            Some(pattern) => Ok(Beat::Unresolved(pattern)),
            None => self.answer(id, beat, Ok(())).await.map(Beat::Answered),
        }
    }

    pub async fn resume_heartbeat(
        &self,
        id: &str,
        beat: &Heartbeat,
        (pattern, matches): (Arc<str>, Matches),
    ) -> Result<Assigned, ApiError> {
        let resolved =
            self.change(|table, now| table.resolve(id, (&beat.member, pattern), matches, now));
        self.answer(id, beat, resolved).await
    }

    pub async fn describe_modern(&self, id: &str, kind: Kind) -> Result<Description, ApiError> {
        let description = self.table.borrow().of_kind(id, kind)?.describe();
        self.term.settled().await;
        Ok(description)
    }

    /// Says whether offsets may be read in a member's name.
    pub fn admit_reader(&self, id: &str, member: &str, epoch: i32) -> Result<(), ErrorCode> {
        let table = self.table.borrow();
        table
            .modern(id)
            .map_or(Ok(()), |group| group.admit_reader(member, epoch))
    }

    pub(super) async fn join_consumer_group(
        &self,
        id: &str,
        join: Join,
        taken: Taken,
    ) -> Result<Joined, ErrorCode> {
        let topics = self.cluster.metadata();
        let admitted = self.change(|table, now| table.admit_classic(id, &join, &*topics, now))?;
        drop((join, taken));
        self.update_targets(id).await.map_err(|error| error.code)?;
        let joined = self.change(|table, now| table.answer_classic(id, admitted, now));
        self.term.settled().await;
        joined
    }

    /// If memory is short, a member that joins is turned away, and the others keep what they have.
    async fn answer(
        &self,
        id: &str,
        beat: &Heartbeat,
        resolved: Result<(), ApiError>,
    ) -> Result<Assigned, ApiError> {
        let updated = resolved.and(self.update_targets(id).await);
        let answer = self.change(|table, now| match updated {
            Err(error) if beat.epoch == 0 => {
                let departure = Heartbeat {
                    epoch: -1,
                    ..beat.clone()
                };
                table
                    .depart(id, &departure, &*self.cluster.metadata(), now)
                    .and(Err(error))
            }
            _ => table.answer(id, beat, now),
        });
        self.term.settled().await;
        answer
    }

    /// Members that arrive while an assignor works share the next run.
    async fn update_targets(&self, id: &str) -> Result<(), ApiError> {
        let is_due = || {
            let (table, version) = (self.table.borrow(), self.cluster.metadata().version.0);
            table.modern(id).is_some_and(|it| it.needs_targets(version))
        };
        if !is_due() {
            return Ok(());
        }
        let _turn = self.assigning.lock().await;
        let topics = self.cluster.metadata();
        let posed = self
            .table
            .borrow()
            .modern(id)
            .filter(|_| is_due())
            .map(|it| it.pose(topics.version.0));
        let Some((ticket, problem)) = posed else {
            return Ok(());
        };
        let mut pacer = Pacer::new(self.term.scheduler());
        let solution = problem
            .solve(&*topics, &mut async || pacer.pace().await)
            .await;
        self.change(|table, now| table.install(id, ticket, solution, now))
    }
}
