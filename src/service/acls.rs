//! Creates, describes and deletes ACLs.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Caller, Service};
use crate::cluster::{Change, Metadata};
use crate::model::{ApiError, ErrorCode};
use crate::security::{Acl, AclFilter, Acls, Entry, Operation, Resource};

const MAX_ACLS: usize = 100_000;
/// How many ACLs are stored as one change. Of more, denials come first and go last, so that no
/// step on the way allows what neither end does.
const ACLS_AT_ONCE: usize = 2048;
/// Each filter is a pass over all ACLs.
const MAX_FILTERS: usize = 1000;

impl Service {
    pub async fn create_acls(
        &self,
        caller: &Caller,
        acls: impl Iterator<Item = &Acl>,
    ) -> Result<(), ApiError> {
        self.authorize_acls(caller, Operation::Alter)?;
        let (known, mut new) = (self.cluster.metadata().acls.clone(), BTreeSet::new());
        for acl in acls {
            new.extend((!known.contains(acl)).then_some((acl.entry.permission, acl)));
            caller.pace().await;
        }
        drop(known);
        let new = Vec::from_iter(new.into_iter().map(|(_, acl)| acl));
        for (done, wave) in (0..).step_by(ACLS_AT_ONCE).zip(new.chunks(ACLS_AT_ONCE)) {
            let plan = |metadata: &Metadata| {
                if metadata.acls.count() + new.len() - done > MAX_ACLS {
                    return Err(too_many("The ACLs may number", MAX_ACLS));
                }
                let changes = wave.iter().map(|acl| Change::Acl(Acl::clone(acl)));
                Ok((changes.collect(), ()))
            };
            self.cluster.update(plan).await?;
            self.audit_acls(caller, "create_acl", wave).await;
        }
        Ok(())
    }

    /// Those of one pattern are adjacent. A faulty filter is reported only to who may describe ACLs.
    pub async fn describe_acls(
        &self,
        caller: &Caller,
        filter: Result<AclFilter<'_>, ApiError>,
    ) -> Result<Vec<Acl>, ApiError> {
        self.authorize_acls(caller, Operation::Describe)?;
        select(caller, &self.cluster.metadata().acls.clone(), filter).await
    }

    /// Deletes what the filters select, and gives that for each.
    pub async fn delete_acls<'a>(
        &self,
        caller: &Caller,
        filters: impl ExactSizeIterator<Item = Result<AclFilter<'a>, ApiError>> + Clone,
    ) -> Result<Vec<Result<Vec<Acl>, ApiError>>, ApiError> {
        'search: loop {
            self.authorize_acls(caller, Operation::Alter)?;
            if filters.len() > MAX_FILTERS {
                return Err(too_many("A request's filters may number", MAX_FILTERS));
            }
            let acls = self.cluster.metadata().acls.clone();
            let (mut matches, mut count) = (Vec::new(), 0);
            for filter in filters.clone() {
                let found = select(caller, &acls, filter).await;
                count += found.as_ref().map_or(0, Vec::len);
                if count > MAX_ACLS {
                    return Err(too_many("A request's matches may number", MAX_ACLS));
                }
                matches.push(found);
                caller.pace().await;
            }
            let mut gone = BTreeSet::new();
            for acl in matches.iter().flatten().flatten() {
                gone.insert((Reverse(acl.entry.permission), acl));
                caller.pace().await;
            }
            let gone = Vec::from_iter(gone.into_iter().map(|(_, acl)| acl));
            for (n, wave) in gone.chunks(ACLS_AT_ONCE).enumerate() {
                let plan = |metadata: &Metadata| {
                    // The search yields, so the ACLs may have changed under it.
                    let holds = n > 0 || Arc::ptr_eq(&metadata.acls, &acls);
                    let wave = wave.iter().filter(|_| holds).map(|acl| Acl::clone(acl));
                    Ok((wave.map(Change::DeleteAcl).collect(), holds))
                };
                if !self.cluster.update(plan).await? {
                    continue 'search;
                }
                self.audit_acls(caller, "delete_acl", wave).await;
            }
            return Ok(matches);
        }
    }

    fn authorize_acls(&self, caller: &Caller, operation: Operation) -> Result<(), ApiError> {
        if !self.config.security.acls {
            let message = "ACLs are off; start the broker with --acls";
            return Err(ApiError::new(ErrorCode::SecurityDisabled, message));
        }
        self.authorize(caller, operation, Resource::Cluster)
    }

    async fn audit_acls(&self, caller: &Caller, action: &'static str, acls: &[&Acl]) {
        for Acl { pattern, entry } in acls {
            let resource = format!("{:?}:{:?}:{}", pattern.resource, pattern.kind, pattern.name);
            let Entry {
                principal,
                host,
                operation,
                permission,
            } = entry;
            let detail = format!("{permission:?} {operation:?} to {principal} from {host}");
            self.audit_change(caller, action, resource, detail);
            caller.pace().await;
        }
    }
}

async fn select(
    caller: &Caller,
    acls: &Acls,
    filter: Result<AclFilter<'_>, ApiError>,
) -> Result<Vec<Acl>, ApiError> {
    let (filter, mut found) = (filter?, Vec::new());
    for selected in acls.select(&filter) {
        found.extend(selected);
        caller.pace().await;
    }
    Ok(found)
}

fn too_many(what: &str, limit: usize) -> ApiError {
    ApiError::new(
        ErrorCode::PolicyViolation,
        format!("{what} at most {limit}"),
    )
}
