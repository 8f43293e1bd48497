//! Questions about records' lifetimes that change nothing: a dry run of a config, and why a record has ended.

use std::collections::BTreeSet;
use std::time::Duration;

use super::keys::each_partition;
use super::{
    Caller, ConfigAlteration, ConfigEdit, ConfigOperation, ConfigResource, ConfigResourceType,
    Service,
};
use crate::model::{ApiError, Offset};
use crate::protocol::{DryRunReport, DryRunRequest, ExplainRequest};
use crate::security::Operation;

impl Service {
    pub async fn dry_run(
        &self,
        caller: &Caller,
        asked: &DryRunRequest,
    ) -> Result<DryRunReport, ApiError> {
        let timeout = Duration::from_millis(asked.timeout_ms);
        let reach = self.reach(caller, Operation::AlterConfigs, &asked.topic, timeout)?;
        let edits = asked.changes.iter().map(|(name, value)| ConfigEdit {
            operation: match value {
                Some(_) => ConfigOperation::Set,
                None => ConfigOperation::Delete,
            },
            name,
            value: value.as_deref(),
        });
        let alteration = ConfigAlteration {
            resource: ConfigResource {
                kind: ConfigResourceType::Topic,
                name: &asked.topic,
            },
            edits: edits.collect(),
            replaces_all: false,
        };
        let metadata = self.cluster.metadata();
        let config = self.edited_config(&metadata, &reach.topic, &alteration)?;
        let resolved =
            config.resolve(&metadata.configs.topic_defaults(&self.config.topic_defaults))?;
        let named = resolved.keep.iter().flat_map(|it| it.named_types());
        let named = named.chain(resolved.ttl.iter().flat_map(|it| it.named_types()));
        let unmatched = std::cell::RefCell::new(BTreeSet::from_iter(named));
        let counts = each_partition(reach.topic.indexes(), async |index| {
            let found = self
                .cluster
                .dry_run(reach.partition(index), &config)
                .await?;
            (unmatched.borrow_mut()).retain(|name| !found.matched_types.contains(*name));
            Ok((found.live_records, found.would_end))
        })
        .await?;
        let unmatched = unmatched.into_inner().into_iter();
        Ok(DryRunReport {
            live_records: counts.iter().map(|it| it.0).sum(),
            would_end: counts.iter().map(|it| it.1).sum(),
            unmatched_types: unmatched
                .map(|it| String::from_utf8_lossy(it).into())
                .collect(),
        })
    }

    pub async fn explain(
        &self,
        caller: &Caller,
        asked: &ExplainRequest,
    ) -> Result<String, ApiError> {
        let timeout = Duration::from_millis(asked.timeout_ms);
        let reach = self.reach(caller, Operation::Read, &asked.topic, timeout)?;
        let offset = Offset(asked.offset.max(0));
        self.cluster
            .explain(reach.partition(asked.partition), offset)
            .await
    }
}
