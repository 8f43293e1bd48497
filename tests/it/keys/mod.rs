//! One key over HTTP. `security/http.rs` has its logins and ACLs.

mod cluster;
mod openapi;

use serde_json::json;

use crate::harness::{Broker, Http};

fn start() -> (Broker, Http) {
    let mut broker = Broker::new(&[]);
    let http = broker.with_http();
    broker.restart();
    broker.topic("t", 2, &[]);
    (broker, http)
}

#[test]
fn pages_cover_each_record_of_each_partition_once() {
    let (_broker, http) = start();
    for (partition, values) in [(1, "def"), (0, "abc")] {
        let records = Vec::from_iter(values.chars().map(|it| json!({ "value": it })));
        let path = format!("t/keys/a%2Fb?partition={partition}");
        assert_eq!(http.post(&path, &json!({ "records": records })).status, 201);
        http.append(&format!("t/keys/other?partition={partition}"), "x");
    }
    for (query, all) in [("", "abcdef"), ("&last=2", "bcef"), ("&from=2", "cf")] {
        let (mut page, mut read) = (http.get(&format!("t/keys/a%2Fb?limit=1{query}")), vec![]);
        read.push(page.values().concat());
        while let Some(cursor) = page.body["next"].as_str() {
            page = http.get(&format!("t/keys/a%2Fb?limit=1&cursor={cursor}"));
            read.push(page.values().concat());
        }
        assert_eq!((&*read.concat(), page.tag), (all, None));
    }
}

#[test]
fn a_web_page_cannot_use_a_listener_without_logins() {
    let (_broker, http) = start();
    http.append("t/keys/k", "v");
    let rebound = http.header("Host", "page.example");
    assert_eq!(rebound.delete("t/keys/k").status, 421);
    assert_eq!(rebound.get("t/keys/k").status, 421);
    let form = http.header("Content-Type", "text/plain");
    let posted = form.send("POST", "t/keys/k", r#"{"records": [{}]}"#);
    assert_eq!(posted.status, 415);
    assert_eq!(http.send("OPTIONS", "t/keys/k", "").status, 405);
    assert_eq!(http.get("t/keys/k").values(), ["v"]);
}

#[test]
fn a_misspelt_request_changes_nothing() {
    let (_broker, http) = start();
    http.append("t/keys/k", "v");
    for query in ["erse=true", "erase=yes", "erase=true&erase=false"] {
        assert_eq!(http.delete(&format!("t/keys/k?{query}")).status, 400);
    }
    let bad_marker = json!({ "value": "x", "headers": [["whittle.ttl", "1M"]] });
    let refusal = http.post("t/keys/k", &json!({ "records": [{}, bad_marker] }));
    let cause = refusal.body["error"].as_str().unwrap();
    assert!(cause.starts_with("record 1: whittle.ttl"), "{cause}");
    assert_eq!(http.get("t/keys/k").values(), ["v"]);
}
