"""librdkafka commits offsets and transactions while the broker is killed at random moments."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from broker import eventually, run

KILLS, WRITERS, PARTITIONS = 12, 4, 4
QUICK_RECOVERY = {
    "reconnect.backoff.ms": 10,
    "reconnect.backoff.max.ms": 50,
    "retry.backoff.ms": 10,
    # When librdkafka 2.16 bootstraps again during send_offsets_to_transaction, that call can hang.
    "metadata.recovery.strategy": "none",
    "log_level": 0,
}


def persist(call):
    for _ in range(3):
        try:
            return call()
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise
    return call()


def write(address, name, stop):
    """Each transaction writes its number to every partition and commits it as an offset. Every third aborts."""
    config = {"bootstrap.servers": address, **QUICK_RECOVERY}
    producer, consumer = Producer({**config, "transactional.id": name}), Consumer({**config, "group.id": name})
    persist(lambda: producer.init_transactions(30))
    committed = []
    for number in count(1):
        if stop.is_set():
            break
        producer.begin_transaction()
        for partition in range(PARTITIONS):
            producer.produce("ledger", f"{name} {number}", partition=partition)
        offsets = [TopicPartition("ledger", 0, number)]
        persist(lambda at=offsets: producer.send_offsets_to_transaction(at, consumer.consumer_group_metadata(), 30))
        assert producer.flush(60) == 0
        if number % 3:
            persist(lambda: producer.commit_transaction(30))
            committed.append(number)
        else:
            persist(lambda: producer.abort_transaction(30))
    assert consumer.committed([TopicPartition("ledger", 0)], 30)[0].offset == committed[-1]
    consumer.close()
    return committed


def test_every_transaction_ends_as_it_was_acknowledged(broker):
    broker.create_topic("ledger", PARTITIONS)
    stop, rng = Event(), random.Random(1)
    with ThreadPoolExecutor(WRITERS) as pool:
        writers = {f"w{n}": pool.submit(write, broker.address, f"w{n}", stop) for n in range(WRITERS)}
        try:
            for _ in range(KILLS):
                eventually(lambda: 'whittle_transactional_ids{state="Ongoing"}' in broker.http("/metrics"), "work")
                time.sleep(rng.uniform(0.2, 1.2))
                broker.crash_and_restart()
        finally:
            stop.set()
    for partition in range(PARTITIONS):
        lines = run("kcat", "-C", "-b", broker.address, "-t", "ledger", "-p", str(partition), "-e", "-q").splitlines()
        for name, writer in writers.items():
            assert [int(line.split()[1]) for line in lines if line.split()[0] == name] == writer.result()
