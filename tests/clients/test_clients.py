"""kcat, kafka-python, aiokafka and kafkajs, each on its own against one broker."""

import pytest
from clients import TOPIC, Aiokafka, KafkaJs, KafkaPython, Kcat


def numbered(*offsets):
    return [(f"v{offset}", {}) for offset in offsets]


@pytest.mark.parametrize("kind", [Kcat, KafkaPython, Aiokafka, KafkaJs])
def test_a_group_resumes_from_its_commit_over_ended_records_and_a_crash(broker, kind):
    broker.create_topic(TOPIC)
    client = kind(broker.address)
    client.produce(numbered(0, 1, 2))
    assert client.consume(3) == [(0, "v0"), (1, "v1"), (2, "v2")]

    # One gap is inside a batch, and the other reaches the end of the log.
    client.produce(numbered(3, 4, 5, 6, 7))
    client.produce([("command", {"whittle.delete": "4,6-7,self"})])
    broker.crash_and_restart()
    assert client.consume(2) == [(3, "v3"), (5, "v5")]

    # The committed offset falls below the log start.
    client.produce([*numbered(9, 10), ("snapshot", {"whittle.purge.before": "self"}), *numbered(12)])
    assert client.consume(2) == [(11, "snapshot"), (12, "v12")]


@pytest.mark.parametrize("kind", [KafkaPython, Aiokafka, KafkaJs])
def test_a_reader_gets_committed_transactions_only(broker, kind):
    broker.create_topic(TOPIC)
    client = kind(broker.address)
    for value, commit in [("first", True), ("aborted", False), ("last", True)]:
        client.transact(value, commit)
    assert client.consume(2) == [(0, "first"), (4, "last")]
