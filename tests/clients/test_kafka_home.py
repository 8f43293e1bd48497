"""Apache Kafka's own tools, Java client and Streams, from the distribution at KAFKA_HOME."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

from broker import ROOT, cluster, eventually, run
from kafka_home import HOME, JAVA, needs_kafka

pytestmark = needs_kafka


def send(broker, topic, *lines):
    run("kcat", "-P", "-b", broker.address, "-t", topic, "-K=", "-Z", "-Xpartitioner=murmur2", stdin="\n".join(lines))


def read(broker, topic):
    return sorted(run("kcat", "-C", "-b", broker.address, "-t", topic, "-e", "-q").splitlines())


def test_topics_and_configs(tool):
    tool("topics --create --topic users --partitions 2 --replication-factor 1 --config cleanup.policy=compact")
    tool("topics --alter --topic users --partitions 3")
    assert re.search(r"PartitionCount: 3\s.*cleanup.policy=compact", tool("topics --describe --topic users"))
    tool("configs --alter --topic users --add-config whittle.keep=[A:2,B:1],whittle.keep.by=[key,header:type]")
    tool("configs --alter --topic users --delete-config cleanup.policy")
    described = tool("configs --describe --topic users")
    assert "whittle.keep=A:2,B:1" in described
    assert "cleanup.policy" not in described
    assert "num.partitions=1" in tool("configs --describe --entity-type brokers --all")
    assert '"partition":"users-2"' in tool("log-dirs --describe")
    assert tool("topics --list").split() == ["users"]
    tool("topics --delete --topic users")
    assert tool("topics --list").split() == []


def test_console_tools_groups_and_deleting_records(tool, tmp_path):
    def lag():
        return re.search(r"readers +lines +0 +(\d+) +(\d+) +(\d+)", tool("consumer-groups --describe --group readers"))

    tool("console-producer --topic lines", stdin="a\nb\nc\nd\n")
    consume = "console-consumer --topic lines --group readers --from-beginning --max-messages"
    assert tool(f"{consume} 3").split() == ["a", "b", "c"]
    assert lag().groups() == ("3", "4", "1")
    assert re.search(r"readers +Empty", tool("consumer-groups --list --state"))

    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "partitions": [{"topic": "lines", "partition": 0, "offset": 2}]}))
    assert "low_watermark: 2" in tool(f"delete-records --offset-json-file {plan}")
    assert tool("get-offsets --topic lines --time earliest").split() == ["lines:0:2"]
    tool("consumer-groups --group readers --reset-offsets --to-earliest --topic lines --execute")
    assert tool(f"{consume} 1").split() == ["c"]

    assert "Successful" in tool("consumer-groups --group readers --delete-offsets --topic lines")
    assert lag() is None
    assert "successful" in tool("consumer-groups --group readers --delete")
    assert tool("consumer-groups --list").split() == []


def test_three_nodes_under_the_tools_for_topics_moves_and_elections(tmp_path):
    def tool(line):
        name, *arguments = line.split()
        return run(HOME / f"bin/kafka-{name}.sh", *arguments, "--bootstrap-server", nodes[0].address)

    with cluster(tmp_path) as nodes:
        configs = "--config cleanup.policy=compact --config min.insync.replicas=2 --config min.compaction.lag.ms=60000"
        tool(f"topics --create --topic user-profiles --partitions 6 --replication-factor 3 {configs}")
        assert len(re.findall(r"Isr: \d,\d,\d", tool("topics --describe --topic user-profiles"))) == 6
        send(nodes[0], "user-profiles", *(f"user{n}={n}" for n in range(10)))

        plan = tmp_path / "plan.json"
        plan.write_text(json.dumps({"partitions": [{"topic": "user-profiles", "partition": 0, "replicas": [2, 1]}]}))
        tool(f"reassign-partitions --reassignment-json-file {plan} --execute")
        verify = f"reassign-partitions --reassignment-json-file {plan} --verify"
        eventually(lambda: "is completed" in tool(verify), "the move is over")
        tool("leader-election --election-type preferred --all-topic-partitions")
        assert re.search(r"Partition: 0\s+Leader: 2\s+Replicas: 2,1\s", tool("topics --describe --topic user-profiles"))
        nodes[2].kill()
        assert read(nodes[0], "user-profiles") == [str(n) for n in range(10)]


def test_perf_tools(broker, tool):
    broker.create_topic("load", 4)
    produce = "producer-perf-test --topic load --num-records 5000 --record-size 200 --throughput -1"
    assert "5000 records sent" in tool(produce)
    assert "5000 records sent" in tool(f"{produce} --transactional-id perf --transaction-duration-ms 50")
    header, figures = tool("consumer-perf-test --topic load --num-records 10000").splitlines()[-2:]
    assert dict(zip(header.split(", "), figures.split(", "), strict=True))["data.consumed.in.nMsg"] == "10000"


def test_the_transactions_tool(broker, tool):
    broker.create_topic("ledger")
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": "clerk", "log_level": 0})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce("ledger", b"entry")
    assert producer.flush(30) == 0
    assert re.search(r"clerk\s.*Ongoing", tool("transactions list"))
    assert re.search(r"clerk\s.*Ongoing\s.*ledger-0", tool("transactions describe --transactional-id clerk"))
    producers = tool("transactions describe-producers --topic ledger --partition 0")
    assert producers.splitlines()[1].split()[-1] == "0", "the offset at which its transaction starts"
    tool("transactions forceTerminateTransaction --transactionalId clerk")
    assert "Ongoing" not in tool("transactions list")


def test_a_java_producer_ends_records_in_every_codec(broker):
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        broker.create_topic(codec, config={"whittle.keep": "10"})
    printed = run(*JAVA, Path(__file__).parent / "java/Lifetimes.java", broker.address, *codecs)
    survivors = ["1 kept first", "6 ann carrier", "7 cat carrier", "8 dan null", "9 all carrier"]
    expected = [f"{codec} {survivor} 0" for codec in codecs for survivor in survivors]
    assert [line for line in printed.splitlines() if line.split(" ")[0] in codecs] == expected


@contextmanager
def streams_job(broker, state):
    with (broker.home / "streams.log").open("ab") as log:
        command = [*JAVA, ROOT / "docs/examples/EnrichOrders.java", broker.address, state]
        job = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield
    finally:
        job.kill()
        job.wait()


def test_streams_joins_exactly_once_and_restores_its_store(broker, tmp_path):
    def expect(*more):
        expected.extend(more)
        eventually(lambda: len(read(broker, "enriched-orders")) >= len(expected), "the orders are enriched", 120)
        assert read(broker, "enriched-orders") == sorted(expected)

    expected, state = [], tmp_path / "state"
    broker.create_topic("user-profiles", 2, {"cleanup.policy": "compact"})
    broker.create_topic("orders", 2)
    broker.create_topic("enriched-orders", 2)
    send(broker, "user-profiles", "ann=Ann of Oslo", "bob=Bob", "cat=Cat", "ann=Ann of Rome", "cat=")
    with streams_job(broker, state):
        send(broker, "orders", "1=ann:tea", "2=bob:jam", "3=cat:fish")
        expect("ann:tea for Ann of Rome", "bob:jam for Bob", "cat:fish for a stranger")
        broker.crash_and_restart()
        send(broker, "orders", "4=bob:oats")
        expect("bob:oats for Bob")

    # The job's offsets are past the profiles, so it can have them only from its changelog.
    shutil.rmtree(state)
    with streams_job(broker, state):
        send(broker, "orders", "5=ann:figs", "6=cat:milk")
        expect("ann:figs for Ann of Rome", "cat:milk for a stranger")
