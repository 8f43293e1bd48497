//! `user`, `acl` and `quota`, and logging in with a file of client properties.

use serde_json::json;

use super::{fail, succeed};
use crate::harness::{Broker, free_port, scratch_dir};

#[test]
fn a_new_user_logs_in_and_may_do_what_its_acls_allow() {
    let (mut broker, port, home) = (Broker::new(&[]), free_port(), scratch_dir());
    let listeners = format!("{},sasl_plaintext://127.0.0.1:{port}", broker.address());
    let flags = ["--listen", &listeners, "--acls", "--super-users=ANONYMOUS"];
    broker.flags.extend(flags.map(String::from));
    broker.restart();
    broker.cli("topic create orders-eu");
    broker.feed("user create ann", "\u{feff}old\r\n");
    fail(&broker.line("user create ann"), "new", "--replace");
    broker.feed("user create User:ann --replace", "a \"new\" one\n");
    let mechanisms = ["SCRAM-SHA-256", "SCRAM-SHA-512"];
    assert_eq!(
        broker.json("user list"),
        json!([{ "name": "ann", "mechanisms": mechanisms }])
    );

    let file = home.path().join("client.properties");
    let properties = format!(
        "bootstrap.servers=127.0.0.1:{port}\r\nsecurity.protocol=SASL_PLAINTEXT\r\n\
         sasl.mechanism=SCRAM-SHA-512\r\nsasl.jaas.config=ScramLoginModule required \\\r\n\
         username=\"ann\" password='a \"new\" one';\r\n"
    );
    std::fs::write(&file, properties).unwrap();
    let as_ann = |line: &str| format!("{line} --command-config {}", file.display());
    fail(
        &as_ann("produce orders-eu -v a"),
        "",
        "TopicAuthorizationFailed",
    );
    broker.refuses(
        "acl create --principal ann -o write --topic orders-*",
        "--prefixed",
    );
    broker.cli("acl create --principal ann -o Write,READ --topic orders- --prefixed");
    succeed(&as_ann("produce orders-eu -v a"), "");
    assert_eq!(
        succeed(&as_ann("consume orders-eu --mechanism scram-sha-256"), ""),
        "a\n"
    );

    broker.refuses("acl delete -o write", "--yes");
    broker.cli("acl delete -o write --yes");
    let left = json!([{
        "principal": "User:ann", "permission": "allow", "operation": "read",
        "resource": "topic", "name": "orders-", "pattern": "prefixed", "host": "*",
    }]);
    assert_eq!(broker.json("acl list --principal ann"), left);
    assert_eq!(broker.json("acl list --principal bob"), json!([]));
    broker.cli("user delete ann --yes");
    fail(&as_ann("topic list"), "", "SaslAuthenticationFailed");
}

#[test]
fn a_quota_is_set_listed_and_removed_limit_by_limit() {
    let broker = Broker::start();
    broker.refuses("quota create producer_byte_rate=1MiB", "whose quota");
    broker.cli("quota create --principal User:ann --default-client-id producer_byte_rate=1MiB/s consumer-byte-rate=2k");
    broker.cli("quota create --client-id etl consumer_byte_rate=500");
    broker.cli("quota delete --principal ann --default-client-id consumer_byte_rate --yes");
    let left = json!([{ "entity": { "user": "ann", "client-id": null }, "limits": { "producer_byte_rate": 1_048_576.0 } }]);
    assert_eq!(broker.json("quota list --principal ann"), left);
    broker.refuses("quota delete --principal ann --yes", "no such quota");
    broker.refuses("quota delete --client-id etl", "--yes");
}
