//! Which topics are copied, and their likes on the target.

use anyhow::{Result, ensure};
use siphasher::sip128::SipHasher13;
use uuid::Uuid;

use crate::model::{ErrorCode, Setting, TopicConfig, is_internal_topic};
use crate::tools::client::{Client, Edge, NewTopic, TopicLayout};

/// They decide which records live, or which a producer may write. So they are copied even where
/// the source has them from its brokers' defaults.
const DECISIVE: [&str; 11] = [
    "cleanup.policy",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
    "whittle.keep",
    "whittle.keep.by",
    "whittle.ttl",
];

pub fn chosen(source: &mut Client, named: &[String]) -> Result<Vec<TopicLayout>> {
    if named.is_empty() {
        let mut all = source.topics()?;
        all.retain(|topic| !topic.internal && !is_internal_topic(&topic.name));
        return Ok(all);
    }
    let find = |name: &String| {
        let topic = source.topic(name)?;
        ensure!(
            !topic.internal,
            "{name:?} is the broker's own topic; groups' offsets are copied without it"
        );
        Ok(topic)
    };
    named.iter().map(find).collect()
}

/// Differs for a topic of the same name on another cluster, and for one that was made again.
pub fn source_id(source: &Client, topic: &TopicLayout) -> Uuid {
    let name = format!(
        "{} {} {}",
        source.cluster_id().unwrap_or_default(),
        topic.name,
        topic.id
    );
    Uuid::from_u128(SipHasher13::new().hash(name.as_bytes()).as_u128())
}

/// Makes or grows the topic on the target. Gives the configs that it had to leave out, each with the reason.
pub fn prepare(
    source: &mut Client,
    target: &mut Client,
    topic: &TopicLayout,
) -> Result<Vec<String>> {
    let (name, count) = (&topic.name, topic.partitions.len());
    let (mut accepted, mut configs, mut left_out) = (TopicConfig::new(), Vec::new(), Vec::new());
    let mut in_force = Vec::new();
    for (config, entry) in source.configs(name)? {
        let (value, is_decisive) = (
            entry.value.unwrap_or_default(),
            DECISIVE.contains(&&*config),
        );
        let default = Setting::named(&config).ok().and_then(|it| it.default);
        let is_wanted = entry.set_on_topic || is_decisive && value != default.unwrap_or_default();
        let refusal = match &*config {
            _ if !is_wanted => None,
            "remote.storage.enable" if value != "false" => {
                Some("there is no tiered storage".into())
            }
            _ if config.ends_with(".throttled.replicas") => {
                Some("it names the source's brokers".into())
            }
            _ => accepted
                .set(&config, &value)
                .err()
                .map(|error| error.to_string()),
        };
        match refusal {
            Some(cause) => left_out.push(format!("{config} ({cause})")),
            None if is_wanted => configs.push((config, value)),
            None if is_decisive && !value.is_empty() => in_force.push((config, value)),
            None => {}
        }
    }
    let new = NewTopic {
        name,
        partitions: Some(count as i32),
        replication_factor: None,
        configs: &configs,
    };
    let is_new = match target.create_topic(&new) {
        Err(error) if error.code() == Some(ErrorCode::TopicAlreadyExists) => false,
        // Whoever may not create it is not told that it exists.
        Err(error)
            if error.code() == Some(ErrorCode::TopicAuthorizationFailed)
                && chosen(target, std::slice::from_ref(name)).is_ok() =>
        {
            false
        }
        created => created.map(|()| true)?,
    };
    let present = target.await_leaders(std::slice::from_ref(name))?[0]
        .partitions
        .len();
    ensure!(
        present <= count,
        "{name:?} has {present} partitions on the target and {count} on the source, so its keys would move; delete it on the target"
    );
    if present < count {
        target.grow_topic(name, count as i32, false)?;
    }
    if is_new
        || target
            .offsets(name, Edge::HighWatermark)?
            .iter()
            .all(|end| end.0 == 0)
    {
        // What the operator has set on the target stays.
        let own = target.configs(name)?;
        let differs = |(config, value): &(String, String)| {
            own.get(config)
                .is_some_and(|it| !it.set_on_topic && it.value.as_ref() != Some(value))
        };
        let wanted = configs.into_iter().chain(in_force).filter(differs);
        let changes = Vec::from_iter(wanted.map(|(config, value)| (config, Some(value))));
        if !changes.is_empty() {
            target.alter_configs(name, &changes, false)?;
        }
    }
    Ok(left_out)
}
