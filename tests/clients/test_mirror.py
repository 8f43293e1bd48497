"""A move from Apache Kafka, step by step as the manual has it."""

import json
import signal
import subprocess
import time

from confluent_kafka import Consumer, Producer

from broker import BINARY, eventually, run
from kafka_home import apache_kafka, needs_kafka

pytestmark = needs_kafka


def whittle(address, line, stdin=""):
    return run(BINARY, *line.split(), "-b", address, stdin=stdin)


def records(address, topic):
    lines = whittle(address, f"consume {topic} --json").splitlines()
    return sorted(map(json.loads, lines), key=lambda record: (record["partition"], record["offset"]))


def member(address):
    settings = {"group.id": "billing", "auto.offset.reset": "earliest", "enable.auto.commit": False}
    consumer = Consumer({"bootstrap.servers": address, "log_level": 0, **settings})
    consumer.subscribe(["orders"])
    return consumer


def take(consumer, count):
    taken = [consumer.poll(60) for _ in range(count)]
    # Left to itself, librdkafka also commits past the control records that it has only fetched.
    for last in {message.partition(): message for message in taken}.values():
        consumer.commit(last, asynchronous=False)
    return [int(message.value()) for message in taken]


def test_a_cut_over_with_compaction_transactions_and_a_running_group(broker, tmp_path):
    def transact(numbers):
        for finish, offset in ((producer.abort_transaction, 1_000_000), (producer.commit_transaction, 0)):
            producer.begin_transaction()
            for n in numbers:
                producer.produce("orders", str(n + offset), key=str(n), headers={"n": str(n), "empty": None})
            producer.flush(30)
            finish(30)

    def is_compacted():
        whittle(kafka, "produce profiles -K:", "".join(f"user{n % 7}:{n}\n" for n in range(50)))
        time.sleep(0.3)
        stored = records(kafka, "profiles")
        return len(stored) < stored[-1]["offset"]

    with apache_kafka(tmp_path / "kafka") as kafka:
        whittle(kafka, "topic create orders -p 3 --timeout 2m")
        compaction = "--config cleanup.policy=compact --config segment.ms=100 --config min.cleanable.dirty.ratio=0.01"
        whittle(kafka, f"topic create profiles {compaction}")
        whittle(kafka, "produce profiles -k once -v kept")
        eventually(is_compacted, "Kafka compacts")
        producer = Producer({"bootstrap.servers": kafka, "transactional.id": "till", "compression.type": "zstd"})
        producer.init_transactions(60)
        transact(range(300))
        consumer = member(kafka)
        seen = take(consumer, 100)

        command = [BINARY, "mirror", "--from", kafka, "-b", broker.address, "--follow", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as mirror:
            try:
                for start in range(300, 900, 100):
                    transact(range(start, start + 100))
                    seen += take(consumer, 70)
                eventually(lambda: "billing" in whittle(broker.address, "group list"), "the mirror follows")
                transact(range(900, 1000))
                seen += take(consumer, 30)
                consumer.close()
                mirror.send_signal(signal.SIGINT)
                assert json.loads(mirror.communicate(timeout=120)[0])["groups"] == 1
            finally:
                mirror.kill()
        assert mirror.returncode == 0
        assert records(broker.address, "orders") == records(kafka, "orders")
        positions = [json.loads(whittle(at, "group describe billing --json")) for at in (broker.address, kafka)]
        assert positions[0]["lag"] == positions[1]["lag"] > 0
        latest = [{record["key"]: record for record in records(at, "profiles")} for at in (broker.address, kafka)]
        assert latest[0] == latest[1]

    assert "cleanup.policy=compact" in whittle(broker.address, "topic describe profiles")
    whittle(broker.address, "produce orders -v 1000")
    consumer = member(broker.address)
    seen += take(consumer, 1001 - len(seen))
    assert consumer.poll(2) is None
    consumer.close()
    assert sorted(seen) == list(range(1001))
