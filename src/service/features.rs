//! Kafka's features: the versioned parts of its protocol, which an operator may turn down.

use super::{Caller, Service};
use crate::cluster::Metadata;
use crate::model::{ApiError, ConfigScope, ConfigValues, ErrorCode, Excerpt, FormatLevel};
use crate::security::{Operation, Resource};

/// From format level 2 it is at `max_level`, unless an operator has set a lower one. At 0 it is off.
pub struct Feature {
    pub name: &'static str,
    pub max_level: i16,
}

/// Level 1 is the consumer protocol of KIP-848.
pub const GROUP_VERSION: Feature = Feature::new("group.version", 1);

/// Level 1 is the share groups of KIP-932.
pub const SHARE_VERSION: Feature = Feature::new("share.version", 1);

/// Level 2 is the transactions of KIP-890.
pub const TRANSACTION_VERSION: Feature = Feature::new("transaction.version", 2);

const FEATURES: [Feature; 3] = [GROUP_VERSION, SHARE_VERSION, TRANSACTION_VERSION];

/// It follows the format level: 3.3-IV3, the least that Kafka 4 knows, and then 4.1-IV1, the
/// release whose messages this broker has.
const METADATA_VERSION: &str = "metadata.version";
const METADATA_LEVELS: [i16; 2] = [7, 27];

pub struct FeatureLevels {
    pub name: &'static str,
    pub min: i16,
    pub max: i16,
    pub in_force: i16,
}

pub struct FeatureUpdate<'a> {
    pub name: &'a str,
    pub level: i16,
    /// `None` if the front end could not tell. It is refused.
    pub is_downgrade: Option<bool>,
}

impl Feature {
    const fn new(name: &'static str, max_level: i16) -> Self {
        Self { name, max_level }
    }

    pub fn level(&self, metadata: &Metadata) -> i16 {
        if metadata.format_level < FormatLevel::SECOND {
            return 0;
        }
        let set = metadata.configs.get(&ConfigScope::Features, self.name);
        set.and_then(|it| it.parse().ok()).unwrap_or(self.max_level)
    }
}

fn levels(metadata: &Metadata) -> impl Iterator<Item = FeatureLevels> {
    let own = FeatureLevels {
        name: METADATA_VERSION,
        min: METADATA_LEVELS[0],
        max: METADATA_LEVELS[1],
        in_force: METADATA_LEVELS[usize::from(metadata.format_level >= FormatLevel::SECOND)],
    };
    let others = FEATURES.into_iter().map(|feature| FeatureLevels {
        name: feature.name,
        min: 0,
        max: feature.max_level,
        in_force: feature.level(metadata),
    });
    [own].into_iter().chain(others)
}

impl Service {
    /// A client that has heard of them may go on with them after an operator has turned them down.
    pub fn has_transactions_v2(&self) -> bool {
        self.cluster.metadata().format_level >= FormatLevel::SECOND
    }

    /// Anyone may know them. The number rises whenever they change.
    pub fn features(&self) -> (i64, Vec<FeatureLevels>) {
        let metadata = self.cluster.metadata();
        let known = levels(&metadata).filter(|it| it.max > 0);
        (metadata.version.0, known.collect())
    }

    /// Makes all of the updates, or none.
    pub async fn update_features(
        &self,
        caller: &Caller,
        updates: &[FeatureUpdate<'_>],
        validate_only: bool,
    ) -> Result<(), ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let asked = vec![Ok((ConfigScope::Features, ()))];
        let edit = |metadata: &Metadata, values: &mut ConfigValues, (): &()| {
            for (at, update) in updates.iter().enumerate() {
                let is_repeated = updates[..at].iter().any(|it| it.name == update.name);
                let changes = match is_repeated {
                    true => Err("it is listed twice".into()),
                    false => check(metadata, update),
                };
                if changes.map_err(|cause| refusal(update, &cause))? {
                    values.insert(update.name.into(), update.level.to_string());
                }
            }
            Ok(())
        };
        let outcomes = self.store_configs(caller, validate_only, asked, edit);
        outcomes.await.into_iter().collect()
    }
}

/// Says whether the update changes anything, or why it cannot be made.
fn check(metadata: &Metadata, update: &FeatureUpdate) -> Result<bool, String> {
    let known = levels(metadata).find(|it| it.name == update.name);
    let known = known.ok_or("this broker has no such feature")?;
    let cause = match update.is_downgrade {
        None => "the type of the update is unknown",
        _ if update.level == known.in_force => return Ok(false),
        _ if known.name == METADATA_VERSION => {
            "it follows the format level, which rises once every node is upgraded"
        }
        _ if !(known.min..=known.max).contains(&update.level) => {
            return Err(format!("its levels are {} to {}", known.min, known.max));
        }
        Some(false) if update.level < known.in_force => "that would be a downgrade",
        Some(true) if update.level > known.in_force => "that would be an upgrade",
        Some(_) => return Ok(true),
    };
    Err(cause.into())
}

fn refusal(update: &FeatureUpdate, cause: &str) -> ApiError {
    let (level, name) = (update.level, Excerpt(update.name));
    let message = format!("Invalid update version {level} for feature {name}: {cause}");
    ApiError::new(ErrorCode::InvalidUpdateVersion, message)
}
