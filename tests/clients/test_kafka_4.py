"""What is new in Kafka 4, with its Java client and its scripts."""

import re
from pathlib import Path

from confluent_kafka import Producer

from broker import BINARY, run
from kafka_home import HOME, JAVA, needs_kafka

pytestmark = needs_kafka


def send(broker, topic, lines, *flags):
    run(BINARY, "produce", topic, "-b", broker.address, *flags, stdin=lines)


def test_the_consumer_protocol_and_its_offsets_in_kafkas_format(broker, tool):
    send(broker, "lines", "a\nb\nc\n")
    consume = "console-consumer --topic lines --group readers --from-beginning --command-property"
    assert tool(f"{consume} group.protocol=consumer --max-messages 2").split() == ["a", "b"]
    assert re.search(r"readers +Consumer", tool("groups --list"))
    assert re.search(r"readers +lines +0 +2 +3 +1", tool("consumer-groups --describe --group readers"))
    assert tool(f"{consume} group.protocol=classic --max-messages 1").split() == ["c"]
    formatter = "org.apache.kafka.tools.consumer.OffsetsMessageFormatter"
    stored = tool(
        f"console-consumer --topic __consumer_offsets --from-beginning --timeout-ms 8000 --formatter {formatter}"
    )
    assert re.search(r'"group":"readers","topic":"lines".*"offset":3', stored)


def test_a_share_group_never_gets_a_cancelled_job(broker, tool):
    send(broker, "jobs", "a\ncancelled\nb\n")
    send(broker, "jobs", "x\n", "--delete", "1,self")
    tool("configs --alter --entity-type groups --entity-name workers --add-config share.auto.offset.reset=earliest")
    consume = "console-share-consumer --topic jobs --group workers --max-messages"
    assert tool(f"{consume} 2 --release").split() == ["a", "b"]
    assert tool(f"{consume} 2").split() == ["a", "b"]
    send(broker, "jobs", "c\n")
    assert tool(f"{consume} 1").split() == ["c"]
    assert tool("share-groups --list").split() == ["workers"]
    assert re.search(r"workers +jobs +0 .*5", tool("share-groups --describe --group workers"))
    tool("share-groups --reset-offsets --group workers --topic jobs --to-earliest --execute")
    assert tool(f"{consume} 1").split() == ["a"]
    assert "successful" in tool("share-groups --delete --group workers")


def test_a_java_producer_whose_transaction_timed_out_aborts_and_goes_on(broker):
    broker.create_topic("ledger")
    printed = run(*JAVA, Path(__file__).parent / "java/SlowTransaction.java", broker.address, "ledger")
    assert printed.split().count("aborted") == 2
    assert run(BINARY, "consume", "ledger", "-b", broker.address).split() == ["prompt", "prompt"]


def test_an_operator_aborts_a_transaction(broker, tool):
    broker.create_topic("ledger")
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": "clerk", "log_level": 0})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce("ledger", b"hanging")
    assert producer.flush(30) == 0
    send(broker, "ledger", "later\n")
    tool("transactions abort --topic ledger --partition 0 --start-offset 0")
    assert run(BINARY, "consume", "ledger", "-b", broker.address).split() == ["later"]


def test_the_scripts_for_features_the_quorum_and_quotas(broker, tool):
    assert re.search(r"transaction.version.*FinalizedVersionLevel: 2", tool("features describe"))
    assert re.search(r"LeaderId: +1", tool("metadata-quorum describe --status"))
    assert re.search(r"\n1\s.*Leader", tool("metadata-quorum describe --replication"))
    assert "ShareFetch(78): 1" in tool("broker-api-versions")
    assert "Cluster ID" in run(HOME / "bin/kafka-cluster.sh", "cluster-id", "--bootstrap-server", broker.address)
    tool("configs --alter --entity-type users --entity-name ann --add-config producer_byte_rate=1024")
    assert "producer_byte_rate=1024" in tool("configs --describe --entity-type users")
