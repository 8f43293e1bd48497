//! Stores what is set on brokers, groups, features and quotas, and writes an audit line for each change.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::audit::config_edit;
use super::bulk::in_waves;
use super::{Caller, Service};
use crate::cluster::{Change, Metadata, Topic};
use crate::model::{
    ApiError, ConfigScope, ConfigValues, DynamicConfigs, ErrorCode, FormatLevel, TopicConfig,
};

/// Some 10,000 groups or quotas.
const MAX_BYTES: usize = 4 << 20;

impl Service {
    /// Has `edit` change the values of each item's scope, stores them, and gives the outcomes in order.
    pub(super) async fn store_configs<T>(
        &self,
        caller: &Caller,
        validate_only: bool,
        items: Vec<Result<(ConfigScope, T), ApiError>>,
        edit: impl Fn(&Metadata, &mut ConfigValues, &T) -> Result<(), ApiError>,
    ) -> Vec<Result<(), ApiError>> {
        let store = async |wave: &[&(ConfigScope, T)]| {
            let planned = self.cluster.update(|metadata| {
                let mut configs = DynamicConfigs::clone(&metadata.configs);
                let (mut changes, mut lines) = (Vec::new(), Vec::new());
                let outcomes = Vec::from_iter(wave.iter().map(|(scope, item)| {
                    let (old, mut new) = (configs.values(scope), configs.values(scope));
                    edit(metadata, &mut new, item)?;
                    if new != old {
                        configs = self.with_values(metadata, &configs, scope, &new)?;
                    }
                    if new != old && !validate_only {
                        lines.push((scope, describe_edits(&old, &new)));
                        changes.push(Change::Config(scope.clone(), new));
                    }
                    Ok(())
                }));
                Ok((changes, (outcomes, lines)))
            });
            let (outcomes, lines) = planned.await?;
            for (scope, detail) in lines {
                self.audit_change(caller, "alter_configs", scope, detail);
            }
            Ok(outcomes)
        };
        in_waves(caller, items, store).await
    }

    /// `configs` with these values on the scope, if all of them then still hold together.
    fn with_values(
        &self,
        metadata: &Metadata,
        configs: &DynamicConfigs,
        scope: &ConfigScope,
        values: &ConfigValues,
    ) -> Result<DynamicConfigs, ApiError> {
        let what = "A config of anything but a topic";
        self.cluster
            .require_format_level(FormatLevel::SECOND, what)?;
        let mut next = configs.clone();
        next.set(scope.clone(), values.clone());
        let is_unbounded = matches!(scope, ConfigScope::Group(_) | ConfigScope::Quota(_));
        if is_unbounded && next.size_bytes() > MAX_BYTES.max(configs.size_bytes()) {
            let limit = MAX_BYTES >> 20;
            let message =
                format!("Group configs and quotas may take {limit} MiB in all; delete some");
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        if matches!(scope, ConfigScope::AllBrokers | ConfigScope::Group(_)) {
            next.check_group_configs(scope)?;
        }
        if *scope == ConfigScope::AllBrokers {
            let defaults = next.topic_defaults(&self.config.topic_defaults);
            let unset = TopicConfig::new();
            unset.resolve(&defaults)?;
            let at_risk = |topic: &&Arc<Topic>| topic.config.may_conflict_with_defaults();
            for topic in metadata.topics().filter(at_risk) {
                topic.resolve(&defaults)?;
            }
        }
        Ok(next)
    }
}

fn describe_edits(old: &ConfigValues, new: &ConfigValues) -> String {
    let names = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
    let edits = names.filter_map(|name| {
        let [old, new] = [old, new].map(|it| it.get(name).map(String::as_str));
        config_edit(name, old, new)
    });
    Vec::from_iter(edits).join("; ")
}
