//! Lists, describes and deletes groups.

use crate::coordinator::groups::{Description, Groups, Listing};
use crate::model::ErrorCode;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

impl Service {
    /// The groups that this node coordinates, that are wanted, and that the caller may know of.
    pub async fn list_groups(
        &self,
        caller: &Caller,
        mut is_wanted: impl FnMut(&Listing) -> bool,
    ) -> Result<Vec<Listing>, ErrorCode> {
        let may_describe = |resource: Resource| self.may(caller, Operation::Describe, resource);
        let sees_all = may_describe(Resource::Cluster);
        let mut shown = Vec::new();
        for group in Groups::ask_all(&self.shard, |at| at.list()).await? {
            if is_wanted(&group) && (sees_all || may_describe(Resource::Group(&group.id))) {
                shown.push(group);
            }
            caller.pace().await;
        }
        Ok(shown)
    }

    pub async fn describe_classic_group(
        &self,
        caller: &Caller,
        group: &str,
    ) -> Result<Description, ErrorCode> {
        self.admit_group(caller, Operation::Describe, group)?;
        Groups::ask(&self.shard, group, async |at, id| at.describe(id)).await
    }

    /// Deletes a group that has no members, with its offsets.
    pub async fn delete_group(&self, caller: &Caller, group: &str) -> Result<(), ErrorCode> {
        self.admit_group(caller, Operation::Delete, group)?;
        Groups::ask(&self.shard, group, async |at, id| at.delete(id).await).await
    }
}
