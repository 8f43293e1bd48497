//! The config APIs as tools use them: reading everything, and writing it back.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::{AlterConfigsRequest, alter_configs_request};

use crate::groups::outcome;
use crate::harness::{Broker, Record, Wire, text};
use crate::topics::{alter_request, describe_request};

const SET: i8 = 0;
const DELETE: i8 = 1;
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;

type Configs = BTreeMap<String, String>;

fn described(wire: &mut Wire, kind: i8, name: &str) -> Configs {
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

fn edit(wire: &mut Wire, kind: i8, name: &str, edits: &[(i8, &str, &str)]) -> Result<(), Error> {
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
    for (kind, name) in [(TOPIC, "plain"), (TOPIC, "ruled"), (BROKER, "1")] {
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
    assert_eq!(described(wire, GROUP, "g"), Configs::new());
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
