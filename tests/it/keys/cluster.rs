//! Any node answers for a key, whoever leads its partition.

use std::collections::BTreeMap;

use serde_json::json;

use crate::harness::{Broker, Cluster, Http, eventually};

fn start() -> (Cluster, BTreeMap<i32, Http>) {
    let mut cluster = Cluster::of((1..=3).map(|_| Broker::new(&[])));
    let nodes = cluster.nodes.iter_mut();
    let clients = nodes.map(|(id, node)| (*id, node.with_http())).collect();
    cluster.restart();
    cluster.topic("t", 3, &[]);
    cluster.in_sync("t", &[1, 2, 3]);
    (cluster, clients)
}

#[test]
fn writers_on_every_node_count_up_without_a_repeat_through_a_failover() {
    let (mut cluster, mut clients) = start();
    let first = clients[&1].append("t/keys/counter", "0");
    let partition = first.body["partition"].as_u64().unwrap() as usize;
    let leader = cluster.in_sync("t", &[1, 2, 3])[partition].leader_id.0;
    let count_to = |http: &Http, goal: usize| {
        eventually("the goal is reached", || {
            let last = http.get("t/keys/counter?last=1");
            let Some(tag) = &last.tag else { return false };
            let count: usize = last.values()[0].parse().unwrap();
            let conditional = http.header("If-Match", tag);
            count >= goal || {
                let answer = conditional.append("t/keys/counter", &(count + 1).to_string());
                assert!([201, 412, 503, 504].contains(&answer.status), "{answer:?}");
                false
            }
        })
    };
    std::thread::scope(|scope| {
        for http in clients.values() {
            scope.spawn(|| count_to(http, 10));
        }
    });
    clients.remove(&leader);
    std::thread::scope(|scope| {
        for http in clients.values().chain(clients.values()) {
            scope.spawn(|| count_to(http, 30));
        }
        cluster.node(leader).kill();
    });
    let counts = Vec::from_iter((0..=30).map(|it| it.to_string()));
    for http in clients.values() {
        assert_eq!(http.get("t/keys/counter").values(), counts);
    }
}

#[test]
fn an_erasure_fails_while_a_replica_is_away_and_succeeds_when_it_is_back() {
    let (mut cluster, clients) = start();
    for partition in 0..3 {
        clients[&2].append(&format!("t/keys/someone?partition={partition}"), "a secret");
        clients[&3].append(&format!("t/keys/other?partition={partition}"), "stays");
    }
    eventually("node 3 has them", || {
        cluster.nodes[&3].files_holding("a secret") == 3
    });
    cluster.node(3).kill();
    cluster.in_sync("t", &[1, 2]);
    let refusal = clients[&1].delete("t/keys/someone?erase=true&timeout=2s");
    let cause = refusal.body["error"].as_str().unwrap_or_default();
    assert!(cause.contains("ode 3"), "{refusal:?}");
    assert_eq!(clients[&2].get("t/keys/someone").status, 404);

    cluster.node(3).restart();
    cluster.in_sync("t", &[1, 2, 3]);
    assert_eq!(cluster.nodes[&3].files_holding("a secret"), 0);
    let receipt = clients[&3].delete("t/keys/someone?erase=true");
    assert_eq!(receipt.body["erased_on"], json!([1, 2, 3]), "{receipt:?}");
    for node in cluster.nodes.values() {
        let found = ["a secret", "someone"].map(|it| node.files_holding(it));
        assert_eq!(found, [0; 2]);
        assert!(!node.log().contains("someone"));
    }
    assert_eq!(clients[&1].get("t/keys/other").values(), ["stays"; 3]);
}
