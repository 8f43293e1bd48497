//! Describes and alters the quotas of users and client ids.

use super::{Caller, Service, invalid};
use crate::cluster::Metadata;
use crate::model::{
    ApiError, ConfigScope, ConfigValues, ErrorCode, Excerpt, QuotaEntity, QuotaKind, QuotaName,
};
use crate::security::{Operation, Resource};

/// Selects entities by their parts.
pub struct QuotaFilter {
    pub user: NameFilter,
    pub client_id: NameFilter,
}

pub enum NameFilter {
    /// With this part or without.
    Ignored,
    Absent,
    Present,
    Is(QuotaName),
}

/// The edits of one entity, which succeed or fail together. With no value a quota is removed.
pub type QuotaAlteration<'a> = (QuotaEntity, Vec<(&'a str, Option<f64>)>);

impl NameFilter {
    fn matches(&self, name: Option<&QuotaName>) -> bool {
        match self {
            Self::Ignored => true,
            Self::Absent => name.is_none(),
            Self::Present => name.is_some(),
            Self::Is(wanted) => name == Some(wanted),
        }
    }
}

impl Service {
    /// A faulty filter is reported only to who may describe quotas.
    pub async fn describe_quotas(
        &self,
        caller: &Caller,
        filter: Result<QuotaFilter, ApiError>,
    ) -> Result<Vec<(QuotaEntity, Vec<(String, f64)>)>, ApiError> {
        self.authorize(caller, Operation::DescribeConfigs, Resource::Cluster)?;
        let (filter, metadata, mut found) = (filter?, self.cluster.metadata(), Vec::new());
        for scope in metadata.configs.scopes() {
            if let ConfigScope::Quota(entity) = scope
                && filter.user.matches(entity.user.as_ref())
                && filter.client_id.matches(entity.client_id.as_ref())
            {
                let values = metadata.configs.values(scope).into_iter();
                let rates = values.filter_map(|(name, rate)| Some((name, rate.parse().ok()?)));
                found.push((entity.clone(), rates.collect()));
            }
            caller.pace().await;
        }
        Ok(found)
    }

    /// Gives the outcomes in order. An item that is an error keeps it, if the caller may alter quotas.
    pub async fn alter_quotas<'a>(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = Result<QuotaAlteration<'a>, ApiError>>,
        validate_only: bool,
    ) -> Vec<Result<(), ApiError>> {
        let allowed = self.authorize(caller, Operation::AlterConfigs, Resource::Cluster);
        let asked = asked.map(|asked| {
            let (entity, edits) = allowed.clone().and(asked)?;
            check_edits(&edits)?;
            Ok((ConfigScope::Quota(entity), edits))
        });
        let edit = |_: &Metadata, values: &mut ConfigValues, edits: &Vec<(&str, Option<f64>)>| {
            for &(name, rate) in edits {
                match rate {
                    Some(rate) => values.insert(name.to_owned(), rate.to_string()),
                    None => values.remove(name),
                };
            }
            Ok(())
        };
        let asked = caller.collect(asked).await;
        self.store_configs(caller, validate_only, asked, edit).await
    }
}

fn check_edits(edits: &[(&str, Option<f64>)]) -> Result<(), ApiError> {
    // Kafka has five kinds, and tools remove those that they do not set.
    if edits.len() > 16 {
        return Err(invalid("There are not so many kinds of quota"));
    }
    for (at, &(name, rate)) in edits.iter().enumerate() {
        let kind = QuotaKind::ALL.into_iter().find(|kind| kind.name() == name);
        let fault = match (kind, rate) {
            _ if edits[..at].iter().any(|it| it.0 == name) => "is listed twice",
            (_, None) => continue,
            (None, _) => {
                "is not one of producer_byte_rate, consumer_byte_rate and request_percentage"
            }
            (_, Some(rate)) if !(rate > 0.0 && rate <= i64::MAX as f64) => {
                "must be above 0 and below 2^63"
            }
            (Some(kind), Some(rate)) if kind != QuotaKind::RequestTime && rate.fract() != 0.0 => {
                "must be a whole number"
            }
            _ => continue,
        };
        let message = format!("The quota {} {fault}", Excerpt(name));
        return Err(ApiError::new(ErrorCode::InvalidRequest, message));
    }
    Ok(())
}
