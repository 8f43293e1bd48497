//! `whittle topic describe`, its own request, and the config that older commands read.

use std::process::Command;

use serde_json::Value;

use crate::harness::{BINARY, Broker, RawBatch};
use crate::topics::describe_request;

#[test]
fn the_command_gets_by_its_own_request_the_figures_that_the_old_config_has() {
    let broker = Broker::start();
    broker.topic("t", 3, &[]);
    let mut wire = broker.connect();
    wire.produce("t", RawBatch::of(&["a", "b"]).seal());

    let arguments = ["topic", "describe", "t", "--json", "-b", &broker.address()];
    let output = Command::new(BINARY).args(arguments).output().unwrap();
    let described: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(described["partitions"][0]["live_records"], 2);
    let requests = "whittle_request_latency_seconds_count";
    assert_eq!(broker.metric(requests, r#"api="DescribePartitions""#), 1.0);

    let response = wire.call(1, &describe_request("t", "whittle.partitions"));
    let array = response.results[0].configs[0].value.as_deref().unwrap();
    let rows: Vec<serde_json::Map<_, _>> = serde_json::from_str(array).unwrap();
    assert_eq!(rows.len(), 3);
    for (index, row) in rows.iter().enumerate() {
        assert_eq!(row.len(), 9);
        for (field, value) in row {
            assert_eq!(&described["partitions"][index][field], value, "{field}");
        }
    }
}
