//! The HTTP API has the TLS, the users, the ACLs and the audit trail of the Kafka listeners.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Operation::{AlterConfigs, Delete, Read, Write};
use super::pki::Pki;
use super::{PASSWORD, Secured, TOPIC};
use crate::configs::{self, SET, edit};
use crate::harness::{Broker, Http, eventually};

const KEY: &str = "orders/keys/someone";

fn logged_in(http: &Http, password: &str) -> Http {
    let credentials = BASE64.encode(format!("eve:{password}"));
    http.header("Authorization", &format!("Basic {credentials}"))
}

#[test]
fn each_method_needs_a_login_and_its_acls() {
    let mut unstarted = Broker::new(&[]);
    let http = unstarted.with_http();
    let mut secured = Secured::start(&[&unstarted.flags[0]]);
    let statuses = |http: &Http| {
        [http.append(KEY, "v"), http.get(KEY), http.delete(KEY)].map(|answer| answer.status)
    };
    assert_eq!(statuses(&http), [401; 3]);
    assert_eq!(statuses(&logged_in(&http, "wrong")), [401; 3]);
    let eve = logged_in(&http, PASSWORD);
    for (operations, expected) in [
        (&[AlterConfigs][..], [403; 3]),
        (&[Write], [201, 403, 403]),
        (&[Read, Delete], [403, 200, 403]),
        (&[Write, Delete], [201, 403, 200]),
    ] {
        let allowed = Vec::from_iter(operations.iter().map(|it| (*it, TOPIC)));
        secured.set_acls(&allowed, &[]);
        assert_eq!(statuses(&eve), expected, "with {operations:?}");
    }
    secured.set_acls(&[(Write, TOPIC)], &[]);
    let policy = [(SET, "whittle.markers.enable", "key")];
    edit(&mut secured.admin, configs::TOPIC, TOPIC.1, &policy).unwrap();
    assert_eq!(statuses(&eve), [201, 403, 200]);

    eventually("the trail has it", || {
        let log = secured.broker.log();
        (log.lines()).any(|it| it.contains("User:eve") && it.contains("ended 2 record(s)"))
    });
    assert!(!secured.broker.log().contains("someone"));
}

#[test]
fn it_has_tls_if_a_kafka_listener_has() {
    let pki = Pki::new();
    let (mut broker, _) = pki.broker("broker", &["--tls-client-auth=requested"]);
    let http = broker.with_http().over_tls(pki.path("ca.crt"));
    broker.restart();
    broker.topic(TOPIC.1, 1, &[]);
    assert_eq!(http.append(KEY, "v").status, 201);
    assert_eq!(http.get(KEY).values(), ["v"]);
}
