//! The config APIs as tools use them: reading everything, and writing it back.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::{AlterConfigsRequest, alter_configs_request};

use crate::groups::{join_request, outcome};
use crate::harness::{Broker, RawBatch, Record, Wire, eventually, text};
use crate::topics::{alter_request, describe_request};

pub const SET: i8 = 0;
pub const DELETE: i8 = 1;
pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
const LOGGER: i8 = 8;
pub const GROUP: i8 = 32;

type Configs = BTreeMap<String, String>;

pub fn described(wire: &mut Wire, kind: i8, name: &str) -> Configs {
    let mut request = describe_request(name, "");
    request.resources[0].resource_type = kind;
    request.resources[0].configuration_keys = None;
    let result = wire.call(4, &request).results.remove(0);
    assert_eq!(result.error_code, 0);
    let entries = result.configs.into_iter();
    entries
        .map(|it| (it.name.to_string(), it.value.unwrap().to_string()))
        .collect()
}

pub fn edit(
    wire: &mut Wire,
    kind: i8,
    name: &str,
    edits: &[(i8, &str, &str)],
) -> Result<(), Error> {
    let mut request = alter_request(name, edits);
    request.resources[0].resource_type = kind;
    outcome(wire.call(1, &request).responses[0].error_code)
}

fn replace(wire: &mut Wire, kind: i8, name: &str, configs: &Configs) -> Result<(), Error> {
    let configs = configs.iter().map(|(name, value)| {
        let config = alter_configs_request::AlterableConfig::default().with_name(text(name));
        config.with_value(Some(text(value)))
    });
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configs(configs.collect());
    let request = AlterConfigsRequest::default().with_resources(vec![resource]);
    outcome(wire.call(2, &request).responses[0].error_code)
}

#[test]
fn writing_all_described_configs_back_changes_nothing() {
    let mut broker = Broker::start_with(&["--topic-defaults", "retention.ms=-1"]);
    let plain = broker.topic("plain", 1, &[]);
    broker.topic("ruled", 1, &[("whittle.keep", "2")]);
    let wire = &mut broker.connect();
    for (kind, name) in [
        (TOPIC, "plain"),
        (TOPIC, "ruled"),
        (BROKER, "1"),
        (BROKER, ""),
        (GROUP, "g"),
    ] {
        let before = described(wire, kind, name);
        let edits = Vec::from_iter(before.iter().map(|(k, v)| (SET, k.as_str(), v.as_str())));
        assert_eq!(edit(wire, kind, name, &edits), Ok(()), "{name}");
        assert_eq!(replace(wire, kind, name, &before), Ok(()), "{name}");
        assert_eq!(described(wire, kind, name), before);
        if kind == TOPIC {
            let pairs = Vec::from_iter(edits.iter().map(|(_, name, value)| (*name, *value)));
            let copy = format!("copy-of-{name}");
            let created = wire.create_topic(&copy, 1, &pairs);
            assert!(created.configs.unwrap().iter().all(|it| it.value.is_some()));
            assert_eq!(described(wire, TOPIC, &copy), before);
        }
    }
    plain.send(&vec![Record::new("k", "v"); 3]).unwrap();
    broker.restart();
    assert_eq!(plain.offsets(), [0, 1, 2]);
    let wire = &mut broker.connect();
    assert_eq!(described(wire, TOPIC, "plain")["whittle.keep"], "");
    let change = edit(wire, BROKER, "1", &[(SET, "log.retention.ms", "5")]);
    assert_eq!(change, Err(Error::InvalidRequest));
}

#[test]
fn odd_alterations_get_kafkas_answers() {
    use Error::{InvalidConfig, InvalidRequest, InvalidTopicException};
    let broker = Broker::start();
    let (_, wire) = (broker.topic("t", 1, &[]), &mut broker.connect());
    let (retired, flush) = ("message.format.version", (SET, "flush.ms", "1"));
    let cases: [(_, _, &[_], _); 8] = [
        (TOPIC, "t", &[(DELETE, retired, "")], Ok(())),
        (TOPIC, "t", &[(SET, retired, "3.0")], Err(InvalidConfig)),
        (
            TOPIC,
            "t",
            &[(DELETE, "whittle.kep", "")],
            Err(InvalidConfig),
        ),
        (TOPIC, "t", &[flush, flush], Err(InvalidRequest)),
        (TOPIC, "../t", &[flush], Err(InvalidTopicException)),
        (BROKER, "2", &[], Err(InvalidRequest)),
        (GROUP, "g", &[(DELETE, "share.isolation.level", "")], Ok(())),
        (GROUP, "", &[], Err(InvalidRequest)),
    ];
    for (kind, name, edits, expected) in cases {
        assert_eq!(edit(wire, kind, name, edits), expected, "{name} {edits:?}");
    }
    let [mut null, mut twice] = [(); 2].map(|()| alter_request("t", &[flush]));
    null.resources[0].configs[0].value = None;
    twice.resources.push(twice.resources[0].clone());
    for request in [null, twice] {
        let responses = wire.call(1, &request).responses;
        let codes = Vec::from_iter(responses.iter().map(|it| outcome(it.error_code)));
        assert_eq!(codes, vec![Err(InvalidRequest); request.resources.len()]);
    }
    assert_ne!(described(wire, TOPIC, "t")["flush.ms"], "1");
}

#[test]
fn a_resource_that_is_described_twice_is_answered_twice() {
    let broker = Broker::start();
    broker.topic("t", 1, &[]);
    let keys = ["retention.ms", "cleanup.policy"];
    let resources = keys.map(|key| describe_request("t", key).resources.remove(0));
    let request = describe_request("t", "").with_resources(resources.into());
    for version in 1..=4 {
        let results = broker.connect().call(version, &request).results;
        let names = results.iter().map(|it| it.configs[0].name.as_str());
        assert_eq!(Vec::from_iter(names), keys);
    }
}

#[test]
fn a_new_topic_is_judged_by_its_name_first_and_takes_the_last_of_two_values() {
    let broker = Broker::start();
    let mut wire = broker.connect();
    let mut create = |name, config| outcome(wire.create_topic(name, 1, config).error_code);
    assert_eq!(create("t", &[("flush.ms", "x"), ("flush.ms", "7")]), Ok(()));
    assert_eq!(create("t", &[("a", "b")]), Err(Error::TopicAlreadyExists));
    assert_eq!(create("", &[("a", "b")]), Err(Error::InvalidTopicException));
    assert_eq!(
        create("__cluster_metadata", &[]),
        Err(Error::InvalidRequest)
    );
    assert_eq!(described(&mut wire, TOPIC, "t")["flush.ms"], "7");
}

/// The value and the source of one config.
fn sourced(wire: &mut Wire, kind: i8, name: &str, config: &str) -> (String, i8) {
    let mut request = describe_request(name, config);
    request.resources[0].resource_type = kind;
    let entry = wire.call(4, &request).results.remove(0).configs.remove(0);
    (entry.value.unwrap().to_string(), entry.config_source)
}

#[test]
fn a_default_for_all_brokers_acts_on_topics_without_their_own_value() {
    let mut broker = Broker::start_with(&["--topic-defaults", "max.message.bytes=5000"]);
    broker.topic("plain", 1, &[]);
    broker.topic("own", 1, &[("max.message.bytes", "3000")]);
    let takes = |wire: &mut Wire, topic| {
        wire.produce(topic, RawBatch::of(&[&"v".repeat(2000)]).seal())
            .error_code
            == 0
    };
    let wire = &mut broker.connect();
    let defaults = [
        (SET, "message.max.bytes", "1000"),
        (SET, "log.retention.ms", "7200000"),
    ];
    edit(wire, BROKER, "", &defaults).unwrap();
    for _ in 0..2 {
        let wire = &mut broker.connect();
        wire.create_topic("later", 1, &[]);
        assert_eq!(
            ["plain", "own", "later"].map(|it| takes(wire, it)),
            [false, true, false]
        );
        assert_eq!(
            sourced(wire, TOPIC, "plain", "max.message.bytes"),
            ("1000".into(), 3)
        );
        assert_eq!(described(wire, BROKER, "1")["log.retention.hours"], "2");
        assert_eq!(described(wire, BROKER, "").len(), 2);
        broker.restart();
    }
    let wire = &mut broker.connect();
    edit(wire, BROKER, "", &[(DELETE, "message.max.bytes", "")]).unwrap();
    assert_eq!(
        sourced(wire, TOPIC, "plain", "max.message.bytes"),
        ("5000".into(), 4)
    );
    assert!(takes(wire, "plain"));
    assert!(broker.log().contains("message.max.bytes unset (was 1000)"));
}

#[test]
fn a_default_and_a_topic_cannot_be_made_to_conflict_from_either_side() {
    let mut broker = Broker::start();
    broker.topic("t", 1, &[("max.compaction.lag.ms", "10")]);
    let (wire, refused) = (&mut broker.connect(), Err(Error::InvalidConfig));
    let least = |value| [(SET, "log.cleaner.min.compaction.lag.ms", value)];
    assert_eq!(edit(wire, BROKER, "", &least("11")), refused);
    assert_eq!(edit(wire, BROKER, "", &least("10")), Ok(()));
    assert_eq!(
        edit(wire, TOPIC, "t", &[(SET, "max.compaction.lag.ms", "9")]),
        refused
    );
    assert_eq!(edit(wire, BROKER, "", &least("x")), refused);
    assert_eq!(
        edit(wire, BROKER, "", &[(SET, "log.dirs", "/")]),
        Err(Error::InvalidRequest)
    );
    broker.restart();
    assert_eq!(
        described(&mut broker.connect(), TOPIC, "t")["min.compaction.lag.ms"],
        "10"
    );
}

#[test]
fn a_groups_configs_stay_within_the_brokers_bounds() {
    let broker = Broker::start();
    let (wire, refused) = (&mut broker.connect(), Err(Error::InvalidConfig));
    const SESSION: &str = "consumer.session.timeout.ms";
    assert_eq!(sourced(wire, GROUP, "g", SESSION), ("45000".into(), 5));
    assert_eq!(edit(wire, GROUP, "g", &[(SET, SESSION, "6000")]), refused);
    edit(
        wire,
        BROKER,
        "",
        &[(SET, "group.consumer.min.session.timeout.ms", "1000")],
    )
    .unwrap();
    assert_eq!(edit(wire, GROUP, "g", &[(SET, SESSION, "6000")]), Ok(()));
    for (name, value) in [
        (SESSION, "5000"),
        ("share.auto.offset.reset", "by_duration:1h"),
        ("retention.ms", "1"),
    ] {
        assert_eq!(
            edit(wire, GROUP, "g", &[(SET, name, value)]),
            refused,
            "{name}"
        );
    }
    assert_eq!(sourced(wire, GROUP, "g", SESSION), ("6000".into(), 8));
    assert_eq!(sourced(wire, GROUP, "other", SESSION), ("45000".into(), 5));
}

#[test]
fn the_bounds_of_a_classic_members_session_can_be_moved() {
    let broker = Broker::start();
    let wire = &mut broker.connect();
    let allowed = |wire: &mut Wire| {
        [5_999, 6_000, 1_800_000, 1_800_001].map(|ms| {
            let code = wire
                .call(4, &join_request("g").with_session_timeout_ms(ms))
                .error_code;
            outcome(code) != Err(Error::InvalidSessionTimeout)
        })
    };
    assert_eq!(allowed(wire), [false, true, true, false]);
    let (least, most) = (
        "group.min.session.timeout.ms",
        "group.max.session.timeout.ms",
    );
    assert_eq!(
        edit(wire, BROKER, "", &[(SET, most, "5999")]),
        Err(Error::InvalidConfig)
    );
    edit(wire, BROKER, "", &[(SET, least, "1"), (SET, most, "5999")]).unwrap();
    assert_eq!(allowed(wire), [true, false, false, false]);
}

#[test]
fn the_log_level_changes_until_the_next_start_and_spares_the_audit() {
    let mut broker = Broker::start_with(&["--log-level", "warn"]);
    let wire = &mut broker.connect();
    assert_eq!(described(wire, LOGGER, "1")["whittle::kafka"], "WARN");
    let levels = [(SET, "whittle::kafka", "DEBUG"), (SET, "root", "FATAL")];
    edit(wire, LOGGER, "1", &levels).unwrap();
    drop(broker.connect());
    eventually("a debug line is written", || {
        broker.log().contains("a connection ended")
    });
    assert!(broker.log().contains("resource=\"root\" detail=\"FATAL\""));
    for (name, level) in [("audit", "ERROR"), ("root", "LOUD")] {
        assert_eq!(
            edit(wire, LOGGER, "1", &[(SET, name, level)]),
            Err(Error::InvalidConfig)
        );
    }
    edit(wire, LOGGER, "1", &[(DELETE, "whittle::kafka", "")]).unwrap();
    assert_eq!(described(wire, LOGGER, "1")["whittle::kafka"], "FATAL");
    broker.restart();
    assert_eq!(
        described(&mut broker.connect(), LOGGER, "1")["root"],
        "WARN"
    );
}
