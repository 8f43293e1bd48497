//! The features in ApiVersions, and UpdateFeatures.

use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{
    ApiVersionsResponse, UpdateFeaturesRequest, UpdateFeaturesResponse,
};

use crate::kafka::{Context, text};
use crate::service::FeatureUpdate;

pub fn with_features(context: &Context, response: ApiVersionsResponse) -> ApiVersionsResponse {
    if context.version < 3 {
        return response;
    }
    let (epoch, features) = context.service().features();
    // Clients that know only version 3 cannot read a range that starts at 0.
    let supported = features
        .iter()
        .filter(|it| it.min > 0 || context.version > 3);
    let supported = supported.map(|it| {
        SupportedFeatureKey::default()
            .with_name(text(it.name))
            .with_min_version(it.min)
            .with_max_version(it.max)
    });
    let finalized = features.iter().filter(|it| it.in_force > 0).map(|it| {
        FinalizedFeatureKey::default()
            .with_name(text(it.name))
            .with_min_version_level(it.in_force)
            .with_max_version_level(it.in_force)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features_epoch(epoch)
        .with_finalized_features(finalized.collect())
}

pub async fn update_features(
    context: &Context,
    request: UpdateFeaturesRequest,
) -> UpdateFeaturesResponse {
    let updates = request.feature_updates.iter().map(|it| FeatureUpdate {
        name: &it.feature,
        level: it.max_version_level,
        is_downgrade: match (context.version, it.upgrade_type) {
            (0, _) => Some(it.allow_downgrade),
            (_, 1) => Some(false),
            (_, 2 | 3) => Some(true),
            _ => None,
        },
    });
    let (service, updates) = (context.service(), context.collect(updates).await);
    let outcome = service.update_features(&context.caller, &updates, request.validate_only);
    let (code, message) = context.status(&outcome.await);
    let results = updates.iter().filter(|_| code == 0 && context.version < 2);
    let results = results.map(|it| {
        let result = UpdatableFeatureResult::default().with_feature(text(it.name));
        result.with_error_message(None)
    });
    UpdateFeaturesResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results.collect())
}
