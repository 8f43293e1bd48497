//! DescribeClientQuotas and AlterClientQuotas.

use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request, alter_client_quotas_response,
};

use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, QuotaEntity, QuotaName};
use crate::service::{NameFilter, QuotaFilter, invalid, listed_twice};

/// Kafka limits how often an address may connect. Here no such quota exists.
const IP: &str = "ip";
const ONLY_TWO_TYPES: &str = "Quotas are set for a user, a client-id or both";

pub async fn describe_client_quotas(
    context: &Context,
    request: DescribeClientQuotasRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let found = context
        .service()
        .describe_quotas(&context.caller, filter(&request))
        .await;
    let (code, message) = context.status(&found);
    let response = DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    let Ok(found) = found else {
        return draft.push(&response.with_entries(None)).await;
    };
    let entries = found.into_iter().map(|(entity, rates)| {
        let parts = entity.parts().map(|(kind, name)| {
            let part = EntityData::default().with_entity_type(text(kind));
            part.with_entity_name(name.map(text))
        });
        let rates = rates.into_iter();
        let values =
            rates.map(|(name, rate)| ValueData::default().with_key(name.into()).with_value(rate));
        EntryData::default()
            .with_entity(parts.collect())
            .with_values(values.collect())
    });
    draft
        .list(|all| response.clone().with_entries(Some(all)), entries)
        .await
}

fn filter(request: &DescribeClientQuotasRequest) -> Result<QuotaFilter, ApiError> {
    let (mut user, mut client_id, mut address) = (None, None, None);
    for component in &request.components {
        let part = match &*component.entity_type {
            QuotaEntity::USER => &mut user,
            QuotaEntity::CLIENT_ID => &mut client_id,
            IP => &mut address,
            "" => return Err(invalid(ONLY_TWO_TYPES)),
            _ => return Err(ApiError::new(ErrorCode::UnsupportedVersion, ONLY_TWO_TYPES)),
        };
        let wanted = match (component.match_type, &component._match) {
            (0, Some(name)) => NameFilter::Is(QuotaName::Named(name.to_string())),
            (1, None) => NameFilter::Is(QuotaName::Default),
            (2, None) => NameFilter::Present,
            _ => {
                return Err(invalid(
                    "A filter matches a name, the default or any, and only the first has a name",
                ));
            }
        };
        if part.replace(wanted).is_some() {
            return Err(listed_twice());
        }
    }
    if address.is_some() && (user.is_some() || client_id.is_some()) {
        return Err(invalid("A filter by ip cannot have a user or a client-id"));
    }
    let unnamed = || match request.strict || address.is_some() {
        true => NameFilter::Absent,
        false => NameFilter::Ignored,
    };
    Ok(QuotaFilter {
        user: user.unwrap_or_else(unnamed),
        client_id: client_id.unwrap_or_else(unnamed),
    })
}

pub async fn alter_client_quotas(
    context: &Context,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let (service, caller) = (context.service(), &context.caller);
    let entities = context
        .collect(request.entries.iter().map(|it| entity(&it.entity)))
        .await;
    let mentions = caller.count_mentions(entities.iter().flatten()).await;
    let asked = entities
        .iter()
        .zip(&request.entries)
        .map(|(entity, entry)| {
            let entity = entity.clone()?;
            if mentions[&entity] > 1 {
                return Err(listed_twice());
            }
            let edits = entry
                .ops
                .iter()
                .map(|it| (&*it.key, (!it.remove).then_some(it.value)));
            Ok((entity, edits.collect()))
        });
    let outcomes = service
        .alter_quotas(caller, asked, request.validate_only)
        .await;
    let entries = request
        .entries
        .into_iter()
        .zip(outcomes)
        .map(|(entry, outcome)| {
            let parts = entry.entity.into_iter().map(|part| {
                alter_client_quotas_response::EntityData::default()
                    .with_entity_type(part.entity_type)
                    .with_entity_name(part.entity_name)
            });
            let (code, message) = context.status(&outcome);
            alter_client_quotas_response::EntryData::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_entity(parts.collect())
        });
    AlterClientQuotasResponse::default().with_entries(context.collect(entries).await)
}

fn entity(parts: &[alter_client_quotas_request::EntityData]) -> Result<QuotaEntity, ApiError> {
    let (mut user, mut client_id) = (None, None);
    for part in parts {
        let place = match &*part.entity_type {
            QuotaEntity::USER => &mut user,
            QuotaEntity::CLIENT_ID => &mut client_id,
            _ => return Err(invalid(ONLY_TWO_TYPES)),
        };
        let name = match part.entity_name.as_deref() {
            None => QuotaName::Default,
            // Version 0 must be able to describe it.
            Some(name) if (1..=i16::MAX as usize).contains(&name.len()) => {
                QuotaName::Named(name.to_owned())
            }
            Some(_) => return Err(invalid("A name has 1 to 32,767 bytes")),
        };
        if place.replace(name).is_some() {
            return Err(listed_twice());
        }
    }
    match parts {
        [] => Err(invalid(ONLY_TWO_TYPES)),
        _ => Ok(QuotaEntity { user, client_id }),
    }
}
